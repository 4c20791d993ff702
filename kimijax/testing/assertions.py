"""What every check uses to compare results and to name a fault."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kimijax import params
from kimijax.config.mesh import MeshConfig
from kimijax.errors import UserError

MESH_AXES = ("fsdp", "tensor", "expert", "context")
FOR_FINITE = "Add an epsilon to what is divided by or under a root, and mask before an exponential."
FOR_BFLOAT16 = (
    "Weights are float32 and activations are not. Do delicate work in float32, and cast the "
    "result with .astype(x.dtype)."
)
_FOR_MESHES = (
    "Multiply by weights with linear. Do other work inside on_shards, with layouts that keep "
    'whole each axis that it looks along, such as "batch _ heads _" for time.'
)


def check_meshes(
    name: str,
    on: Callable[[Mesh], Any],
    unsplit: Any,
    axes: Sequence[str] = MESH_AXES,
    fix: str = _FOR_MESHES,
) -> None:
    for axis in axes if jax.device_count() > 1 else ():
        mesh = MeshConfig(data=1, **{axis: 2}).build()
        try:
            with error_context(f"{name} fails with mesh.{axis}=2", fix):
                split = on(mesh)
        except UserError as error:
            warn(f"{name} was not checked with mesh.{axis}=2: {error}")
        else:
            assert_close(split, unsplit, f"{name} changes with mesh.{axis}=2", fix, tolerance=1e-3)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@contextlib.contextmanager
def error_context(fault: str, fix: str = "") -> Iterator[None]:
    """JAX's errors say what went wrong, but not which promise that breaks."""
    try:
        yield
    except (AssertionError, UserError):
        raise
    except Exception as error:
        advice = f"{fault}. {fix or _likely_fix(error)}".strip()
        raise AssertionError(f"{advice}\n{type(error).__name__}: {error}") from error


def _likely_fix(error: Exception) -> str:
    if isinstance(error, KeyError):
        return "If it reads what another kind shares, check the two together with check_model."
    if isinstance(error, jax.errors.UnexpectedTracerError):
        return "Pass arrays to later layers in context.shared, and from outside on_shards."
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return "Arrays are traced, and so is context.depth. Choose with jnp.where, and not with if."
    return ""


def finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def difference(found: Any, expected: Any, tolerance: float = 1e-4) -> str | None:
    """Describe the first array that differs. One near zero is allowed the others' noise."""
    ones, others = (
        {path: np.asarray(leaf, np.float64) for path, leaf in params.by_path(tree).items()}
        for tree in (found, expected)
    )
    noise = 1e-3 * max((np.abs(other).max(initial=0) for other in others.values()), default=0)
    for path, other in others.items():
        error, size = np.abs(ones[path] - other).max(initial=0), np.abs(other).max(initial=0)
        if not error <= tolerance * max(size, noise):
            where = f" in {path}" if path else ""
            return f"values of up to {size:.3g} differ by {error:.3g}{where}"
    return None


def assert_close(found: Any, expected: Any, fault: str, fix: str, tolerance: float = 1e-4) -> None:
    if differs := difference(found, expected, tolerance):
        raise AssertionError(f"{fault}: {differs}. {fix}")
