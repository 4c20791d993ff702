"""What every check uses to compare results and to name a fault."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kimijax.config.mesh import MeshConfig
from kimijax.errors import UserError

MESH_AXES = ("fsdp", "tensor", "expert", "context")


def check_meshes(
    name: str, on: Callable[[Mesh], Any], unsplit: Any, axes: Sequence[str] = MESH_AXES
) -> None:
    for axis in axes if jax.device_count() > 1 else ():
        mesh = MeshConfig(data=1, **{axis: 2}).build()
        try:
            with error_context(f"{name} fails with mesh.{axis}=2"):
                split = on(mesh)
        except UserError as error:
            warnings.warn(f"{name} was not checked with mesh.{axis}=2: {error}", stacklevel=2)
        else:
            assert_close(split, unsplit, f"{name} changes with mesh.{axis}=2", tolerance=1e-3)


@contextlib.contextmanager
def error_context(fault: str) -> Iterator[None]:
    """JAX's errors say what went wrong, but not which promise that breaks."""
    try:
        yield
    except (AssertionError, UserError):
        raise
    except Exception as error:
        raise AssertionError(f"{fault}: {error}") from error


def finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def assert_close(found: Any, expected: Any, fault: str, tolerance: float = 1e-4) -> None:
    """Compare each array. One that should be zero is allowed the others' rounding noise."""
    noise = 1e-3 * max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        error, size = np.abs(one - other).max(), np.abs(other).max()
        if not error <= tolerance * max(size, noise):
            raise AssertionError(f"{fault}: values of up to {size:.3g} differ by {error:.3g}.")
