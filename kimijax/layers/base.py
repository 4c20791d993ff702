"""The seams of a decoder: token mixers, channel mixers and the residual stream."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from kimijax import sharding
from kimijax.config.base import Component
from kimijax.errors import UserError
from kimijax.layers.stats import Stats
from kimijax.params import Init

Activations = Float[Array, "B T width"]
Cache = Any
"""A mixer's own pytree for decoding. It is None whenever whole sequences are processed."""


class Context(NamedTuple):
    """Where each token stands: in which document of its row, and how far into it.

    In decoding, a row goes on with one document, and then may have padding, with the id 0.
    """

    segment_ids: Int[Array, "B T"]
    positions: Int[Array, "B T"]

    @property
    def real(self) -> Bool[Array, "B T"]:
        return self.segment_ids > 0

    @classmethod
    def of(cls, segment_ids: Int[Array, "B T"]) -> Self:
        """A new document begins wherever the id changes."""

        def number(ids: Array) -> tuple[Array, Array]:
            index = jnp.arange(ids.shape[1])
            begins = (ids != jnp.roll(ids, 1, axis=1)) | (index == 0)
            return jnp.cumsum(begins, 1), index - jax.lax.cummax(jnp.where(begins, index, 0), 1)

        whole = sharding.on_shards(number, (segment_ids, "batch _"), out=("batch _", "batch _"))
        return cls(*(sharding.place(x, "batch time") for x in whole))


class Module(nnx.Module):
    """Base of the modules behind each seam."""

    def updated_buffers(self, stats: Stats) -> dict[str, Array]:
        """New values for this module's buffers, given what it reported over a whole step.

        Buffers and stats both have a leading axis of stacked layers here.
        """
        return {}

    def for_decoding(self) -> "Module":
        """One layer's module with its weights in the form that decoding keeps them in."""
        return self


class Mixer(Module):
    """Moves information between tokens. The pre-norm and the skip are not its business."""

    @abc.abstractmethod
    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]: ...

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> Cache:
        """The cache of `rows` sequences that have yet to begin, and may reach `length` tokens.

        Its leaves are `History` objects, and arrays with a leading axis of rows.
        """
        raise UserError(
            f"{type(self).__name__} cannot decode. Give it an init_cache method, as the manual's "
            "page on extending shows. A trained run reads its own copy, in its folder plugins/."
        )


class FeedForward(Module):
    """Transforms each token on its own."""

    @abc.abstractmethod
    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]: ...

    def idle_parameters(self) -> int:
        """How many of one layer's parameters a single token does not use."""
        return 0


class Residual(Module):
    """Decides what each sublayer reads, from a carry of fixed shape.

    Each mixer and each feed-forward is one sublayer. They count from 0, and the index after the
    last is the model's output. An index is traced inside a scan.
    """

    @abc.abstractmethod
    def start(self, x: Activations) -> Any: ...

    @abc.abstractmethod
    def read(self, carry: Any, index: int | Int[Array, ""]) -> tuple[Activations, Stats]: ...

    @abc.abstractmethod
    def write(self, carry: Any, y: Activations, index: int | Int[Array, ""]) -> Any: ...


class _Sublayer:
    """What the configs of mixers and feed-forwards have in common."""

    grows_with_width: ClassVar[tuple[str, ...]] = ()
    """The settings that the size dial scales."""

    @abc.abstractmethod
    def flops_per_token(self, width: int, seq_len: int) -> float:
        """Of the forward pass, a multiply-add counting 2."""


class MixerConfig(_Sublayer, Component):
    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, init: Init) -> Mixer: ...

    def splittable_heads(self) -> int | None:
        """A number of heads that `mesh.tensor` has to divide, if there is one."""
        return None


class FeedForwardConfig(_Sublayer, Component):
    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, init: Init) -> FeedForward: ...

    def routed_channels(self, width: int) -> int:
        """How many numbers a token sends to routed experts. Meshes are chosen with this in mind."""
        return 0


class ResidualConfig(Component):
    @abc.abstractmethod
    def build(self, width: int, norm_eps: float, sublayers: int) -> Residual: ...

    @abc.abstractmethod
    def flops_per_token(self, width: int, sublayers: int) -> float:
        """Of the whole model's forward pass."""
