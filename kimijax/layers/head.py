"""A model's output, and the head that turns it into logits."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kimijax import sharding
from kimijax.layers.base import Activations, Context, Module
from kimijax.layers.stats import Stats

Logits = Float[Array, "B T vocab"]
Matrix = Float[Array, "width vocab"]


class Head(Module):
    """An output head works on each token alone.

    It is called on one device's tokens, a chunk at a time, and sees all of its weights whole.
    """

    @abc.abstractmethod
    def __call__(self, x: Activations, matrix: Matrix) -> Logits: ...


class SoftCappedHead(Head):
    def __init__(self, cap: float) -> None:
        self.cap = cap

    def __call__(self, x: Activations, matrix: Matrix) -> Logits:
        return self.cap * jnp.tanh(_logits(None, x, matrix) / self.cap)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """Logits are formed only on request, so that a loss can work through them in chunks.

    Attributes:
        head_layer: None if the logits are the plain product with `head`.
        context: as the last layer left it.
    """

    hidden: Activations
    head: Matrix
    stats: Stats
    head_layer: Head | None = None
    context: Context | None = None

    @property
    def logits(self) -> Logits:
        return _all_logits(self)

    def at(self, hidden: Activations) -> Self:
        """Return the output that the same head gives for other hidden states."""
        return dataclasses.replace(self, hidden=hidden.astype(self.hidden.dtype))


@jax.jit
def _all_logits(output: Output) -> Logits:
    with jax.sharding.use_abstract_mesh(jax.typeof(output.head).sharding.mesh):
        return _on_tokens(lambda logits_of, x: logits_of(x), output, (), "batch time _")


def map_logits(function: Callable[..., Any], output: Output, *arrays: Array) -> Any:
    """Return `function(logits [N, vocab], *arrays [N])` for all tokens, as arrays [B, T].

    It works through chunks of N tokens, so that the logits never exist all at once.
    """

    def local(logits_of: Callable[[Array], Array], hidden: Array, *arrays: Array) -> Any:
        @jax.checkpoint
        def of_chunk(chunk: tuple[Array, ...]) -> Any:
            return function(logits_of(chunk[0][None])[0], *chunk[1:])

        # Padding with zeros would give a head that normalizes a gradient of NaN.
        results = jax.lax.map(of_chunk, tuple(chunks(x, "edge") for x in (hidden, *arrays)))
        return jax.tree.map(lambda x: unchunked(x, hidden.shape[:2]), results)

    return _on_tokens(local, output, arrays, "batch time")


def _on_tokens(
    function: Callable[..., Any], output: Output, arrays: tuple[Array, ...], out: str
) -> Any:
    """Run `function(logits_of, hidden, *arrays)` on each device's tokens."""
    weights, structure = jax.tree.flatten((output.head_layer, output.head))

    def local(*inputs: Array) -> Any:
        layer, matrix = jax.tree.unflatten(structure, inputs[: len(weights)])
        return function(lambda x: _logits(layer, x, matrix), *inputs[len(weights) :])

    return sharding.on_shards(
        local,
        *((weight, "_ " * weight.ndim) for weight in weights),
        (output.hidden, "batch time _"),
        *((x, "batch time") for x in arrays),
        out=out,
    )


def _logits(layer: Head | None, x: Activations, matrix: Matrix) -> Logits:
    if layer:
        return layer(x, matrix).astype(jnp.float32)
    return jnp.matmul(x, matrix, preferred_element_type=jnp.float32)


def chunk_size(*, on_cpu: bool) -> int:
    """Each chunk reads and writes the head's whole gradient, which an accelerator does slowly."""
    return 512 if on_cpu else 2048


def chunks(x: Array, mode: str = "constant") -> Array:
    """Reshape [B, T, ...] to [chunks, tokens, ...], padded in a mode of `jnp.pad`."""
    x = x.reshape(-1, *x.shape[2:])
    size = min(chunk_size(on_cpu=sharding.on_cpu()), len(x))
    x = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1), mode)
    return x.reshape(-1, size, *x.shape[1:])


def unchunked(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(-1, *shape[2:])[: shape[0] * shape[1]].reshape(shape)
