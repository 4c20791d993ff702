"""The interfaces of a decoder's embedding, mixers, feed-forwards, norms and residual connection."""

import abc
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from kimijax import sharding
from kimijax.errors import UserError
from kimijax.layers.norm import rms_norm
from kimijax.layers.stats import Stats

Activations = Float[Array, "B T width"]
Cache = Any
"""A layer's own pytree for decoding. It is None whenever whole sequences are processed."""


class Context(NamedTuple):
    """What a layer knows besides its input.

    Attributes:
        segment_ids: each token's document within its packed sequence. In decoding, a sequence
            continues one document, and may end in padding with the id 0.
        positions: within the document.
        tokens: the ids, which are 0 at media. None if the model was given embeddings.
        depth: the number of the layer, from 0. It is always traced.
        shared: a layer may add arrays to this, or replace them, for later layers to read.
    """

    segment_ids: Int[Array, "B T"]
    positions: Int[Array, "B T"]
    tokens: Any = None
    depth: Any = None
    shared: Any = None

    @property
    def real(self) -> Bool[Array, "B T"]:
        return self.segment_ids > 0

    @classmethod
    def of(cls, segment_ids: Int[Array, "B T"], tokens: Int[Array, "B T"] | None = None) -> Self:
        """A new document begins wherever the id changes."""

        def number(ids: Array) -> tuple[Array, Array]:
            index = jnp.arange(ids.shape[1])
            begins = (ids != jnp.roll(ids, 1, axis=1)) | (index == 0)
            return jnp.cumsum(begins, 1), index - jax.lax.cummax(jnp.where(begins, index, 0), 1)

        whole = sharding.on_shards(number, (segment_ids, "batch _"), out=("batch _", "batch _"))
        segment_ids, positions = (sharding.place(x, "batch time") for x in whole)
        ids = None if tokens is None else sharding.place(tokens, "batch time")
        return cls(segment_ids, positions, ids).at(0, {})

    def at(self, depth: int | Int[Array, ""], shared: dict[str, Any]) -> Self:
        """Return one layer's context, with a copy of `shared` that the layer is free to change."""
        return self._replace(depth=jnp.int32(depth), shared=jax.tree.map(lambda x: x, shared))


class Module(nnx.Module):
    """The base of everything that a kind builds."""

    def updated_buffers(self, stats: Stats) -> dict[str, Array]:
        """Return new values for this module's buffers, given its stats over a whole step.

        In a layer of the stack, buffers and stats both have a leading axis of layers here.
        """
        return {}

    def for_decoding(self) -> "Module":
        """Return one layer's module, with its weights in the form that decoding reads."""
        return self


class Mixer(Module):
    """A token mixer. The stack applies the pre-norm and the residual connection around it."""

    @abc.abstractmethod
    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]: ...

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> Cache:
        """Return the empty cache of `rows` sequences that may reach `length` tokens.

        Its leaves are `History` objects, and arrays with a leading batch axis.
        """
        raise UserError(
            f"{type(self).__name__} cannot decode. Give it an init_cache method, as the manual's "
            "page on extending shows. A trained run reads its own copy, in its folder plugins/."
        )


class TokenWise(Module):
    """A layer that transforms each token on its own, unless it defines `init_cache`.

    With that method it may read earlier tokens, and takes and returns a cache as a mixer does.
    """

    @abc.abstractmethod
    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]: ...

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> Cache:
        return None


class FeedForward(TokenWise):
    """A feed-forward. The stack applies the pre-norm and the residual connection around it."""

    def idle_parameters(self) -> int:
        """Count the parameters of one layer that a single token does not use."""
        return 0


class Embedding(TokenWise):
    """An embedding turns the rows that the model has looked up into the first layer's input."""


def takes_cache(layer: Mixer | TokenWise) -> bool:
    return type(layer).init_cache is not TokenWise.init_cache


def apply(
    layer: Any, x: Activations, context: Context, cache: Cache = None
) -> tuple[Activations, Cache, Stats]:
    """Call a mixer, a feed-forward or an embedding, whether or not it takes a cache."""
    results = layer(x, context, cache) if takes_cache(layer) else layer(x, context)
    wanted = ("y", "cache", "stats") if takes_cache(layer) else ("y", "stats")
    if not isinstance(results, tuple | list) or len(results) != len(wanted):
        raise UserError(f"{type(layer).__name__} must return a tuple of {', '.join(wanted)}.")
    return results[0], results[1] if takes_cache(layer) else None, results[-1]


class Norm(Module):
    """A norm works on each token alone. `gain` is the model's, and starts at one."""

    @abc.abstractmethod
    def __call__(
        self, x: Activations, gain: Float[Array, " width"], context: Context
    ) -> tuple[Activations, Stats]: ...


class Residual(Module):
    """A residual connection: it decides what each sublayer reads, from a carry of fixed shape.

    Each mixer and each feed-forward is one sublayer. They count from 0, and the index after the
    last is the model's output. An index is traced inside a scan.
    """

    @abc.abstractmethod
    def start(self, x: Activations) -> Any: ...

    @abc.abstractmethod
    def read(self, carry: Any, index: int | Int[Array, ""]) -> tuple[Activations, Stats]: ...

    @abc.abstractmethod
    def write(self, carry: Any, y: Activations, index: int | Int[Array, ""]) -> Any: ...

    def pre_norm(
        self, carry: Any, index: int | Int[Array, ""], gain: nnx.Param, eps: float
    ) -> tuple[Any, Activations, Stats]:
        """Return the carry, a sublayer's normalised input, and stats. An override can fuse them."""
        x, stats = self.read(carry, index)
        return carry, rms_norm(x, gain, eps), stats

    def unrolled(self) -> "Residual":
        """Return the connection to use when no layer is scanned, so that its carry may change."""
        return self
