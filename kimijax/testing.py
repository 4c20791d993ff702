"""Contract checks for the author of a new token mixer."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimijax import materialize, sharding
from kimijax.layers import Context, Mixer, MixerConfig
from kimijax.params import Init

__all__ = ["check_mixer"]


def check_mixer(config: MixerConfig, width: int = 32, length: int = 37) -> None:
    """Raise AssertionError, naming the broken promise, unless a mixer can be trained safely.

    It must declare a role for each parameter, keep the input's shape, have finite gradients, be
    causal and keep packed documents apart. With two or more devices (JAX_NUM_CPU_DEVICES=2
    simulates them), splitting rows and weights across them must not change its output.
    """
    declared = config.build(width, 1e-5, Init(std=width**-0.5))
    x, other = np.random.default_rng(0).standard_normal((2, 2, length, width), np.float32)
    cut = length // 2
    whole = np.zeros((2, length), np.int32)
    packed = whole + (np.arange(length) >= cut)

    mesh = sharding.single_device()
    with jax.set_mesh(mesh):
        mixer = materialize.initialise(declared, 0, mesh)
        y = np.asarray(_apply(mixer, x, whole))
        if y.shape != x.shape:
            raise AssertionError(f"The mixer turns shape {x.shape} into {y.shape}.")
        gradient = jax.jit(jax.grad(lambda *args: jnp.sum(_apply(*args, packed) ** 2), (0, 1)))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(mixer, x))):
            raise AssertionError("The mixer has gradients that are not finite.")

        other_future = np.concatenate([x[:, :cut], other[:, cut:]], axis=1)
        _agree(_apply(mixer, other_future, whole)[:, :cut], y[:, :cut], "sees later tokens")
        behind_another = np.concatenate([other[:, :cut], x[:, :-cut]], axis=1)
        second = _apply(mixer, behind_another, packed)[:, cut:]
        _agree(second, y[:, :-cut], "lets one packed document affect the next")

    if jax.device_count() > 1:
        mesh = sharding.MeshConfig(data=1, fsdp=2).build()
        with jax.set_mesh(mesh):
            split = _apply(materialize.initialise(declared, 0, mesh), x, whole)
        _agree(split, y, "depends on the mesh")


@jax.jit
def _apply(
    mixer: Mixer, x: Float[Array, "B T width"], segment_ids: Int[Array, "B T"]
) -> Float[Array, "B T width"]:
    with jax.default_matmul_precision("highest"):
        return mixer(sharding.place(x, "batch time _"), Context.of(segment_ids), None)[0]


def _agree(found: Array, expected: np.ndarray, fault: str) -> None:
    error = np.abs(np.asarray(found) - expected).max()
    if not error <= 1e-4 * np.abs(expected).max():
        raise AssertionError(f"The mixer {fault}: outputs differ by {error:.3g}.")
