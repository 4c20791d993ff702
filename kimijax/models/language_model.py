"""The language model: embedding, layers and output head."""

from contextlib import AbstractContextManager
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int

from kimijax import sharding
from kimijax.config.model import ModelConfig
from kimijax.errors import UserError
from kimijax.layers import stats
from kimijax.layers.base import Activations, Cache, Context, Module, apply
from kimijax.layers.head import Output
from kimijax.layers.parts import part
from kimijax.layers.sequence import lookup
from kimijax.layers.stats import Stats
from kimijax.models import materialize
from kimijax.models.mup import reparametrise
from kimijax.models.stack import StackedSpan, Stream, fold, init_of, pre_norm
from kimijax.models.vision import Projector, Tower, insert
from kimijax.params import Role, gain, replaced
from kimijax.patches import Patches


class LanguageModel(nnx.Module):
    """The `_layer` beside a weight is what its kind built, and is None for the plain kind."""

    def __init__(self, config: ModelConfig) -> None:
        """Declare the weights. `create` and `outline` return models that can be used."""
        self.config = config
        init, width = init_of(config), config.width
        sizes, table_width = (width, config.norm_eps, init), config.embedding.table_width(width)
        self.embedding = init.embedding(table_width)
        self.embedding_layer = config.embedding.build(*sizes)
        self.residual = config.residual.build(width, config.norm_eps, 2 * config.layers)
        self.spans = nnx.List([StackedSpan(config, span) for span in fold(config.layer_specs())])
        # A tied table has the embedding's scale, so muP's scale for the head goes into this norm.
        self.final_norm = gain(width, readout=config.tie_embeddings)
        self.final_norm_layer = config.norm.build(*sizes)
        if not config.tie_embeddings:
            self.head = init.normal((width, config.vocabulary), Role("head", "embed _"))
        self.head_layer = config.head.build(*sizes)
        self.loss = config.loss.build(*sizes)
        if config.vision:
            self.vision = Tower(config.vision, init, remat=config.remat != "none")
            self.projector = Projector(config.vision, table_width, init)
        if config.mup_base_width:
            wider = LanguageModel(config.resized(2 * width).override({"mup_base_width": None}))
            reparametrise(self, wider, width / config.mup_base_width)

    @classmethod
    def create(cls, config: ModelConfig, seed: int = 0, mesh: Mesh | None = None) -> Self:
        """Return a freshly initialised model, on one device unless a mesh is given."""
        return materialize.initialize(cls(config), seed, mesh or sharding.single_device())

    @classmethod
    def outline(cls, config: ModelConfig, mesh: Mesh | None = None) -> Self:
        """Return an abstract model, of shapes, roles and shardings alone. Nothing is allocated."""
        return materialize.abstract(cls(config), mesh or sharding.single_device())

    @property
    def dtype(self) -> jnp.dtype:
        with self.mesh_context():
            automatic = "float32" if sharding.on_cpu() else "bfloat16"
        return jnp.dtype(automatic if self.config.dtype == "auto" else self.config.dtype)

    def __call__(
        self,
        tokens: Int[ArrayLike, "B T"] | None = None,
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        *,
        embeddings: Activations | None = None,
        media: Patches | None = None,
    ) -> Output:
        """Run on token ids, or on embeddings. A change of segment id begins a new document.

        `media` take the place of their placeholders.
        """
        if (tokens is None) == (embeddings is None):
            raise ValueError("Pass either tokens or embeddings.")
        ids = None if tokens is None else self._checked(tokens)
        if segment_ids is not None:
            segment_ids = jnp.asarray(segment_ids)
        with self.mesh_context():
            if media is not None:
                ids, embeddings = self._with_media(ids, embeddings, media)
            return self._forward(ids, embeddings, segment_ids)

    @part("loss")
    def training_loss(
        self, output: Output, targets: Int[Array, "B T"], weights: Float[Array, "B T"]
    ) -> tuple[Float[Array, ""], Stats]:
        """Return the loss summed over tokens, and all stats, which include its further terms."""
        with self.mesh_context():
            summed, own = self.loss(output, targets, weights, self.embedding[...])
        return summed, output.stats | stats.under("loss", own)

    def see(self, media: Patches) -> Float[Array, "R P/4 width"]:
        """Embed each sequence's images and clips, one after another."""
        if not self.config.vision:
            raise UserError("This model has no vision tower, so it takes only text.")
        with self.mesh_context():
            return self._see(media)

    @jax.jit
    @part("vision")
    def _see(self, media: Patches) -> Array:
        return self.projector(self.vision(media, self.dtype))

    @jax.jit
    def _with_media(
        self, tokens: Array | None, rows: Array | None, media: Patches
    ) -> tuple[Array | None, Activations]:
        seen = self.see(media)
        rows = lookup(self.embedding[...], tokens) if rows is None else rows
        if tokens is not None:
            tokens = insert(tokens[..., None], jnp.zeros_like(seen[..., :1]), media)[..., 0]
        return tokens, insert(rows.astype(self.dtype), seen, media)

    def mesh_context(self) -> AbstractContextManager[Any]:
        """Make the weights' mesh the current one, while tracing."""
        return sharding.of_weights(jax.typeof(self.final_norm.get_value()).sharding.mesh)

    def _checked(self, tokens: Int[ArrayLike, "B T"]) -> Int[ArrayLike, "B T"]:
        if isinstance(tokens, jax.core.Tracer):
            return tokens
        ids = np.asarray(tokens)
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise ValueError(f"tokens must be integers [batch, time], not {ids.dtype}{ids.shape}.")
        if ids.min() < 0 or ids.max() >= self.config.vocabulary:
            raise ValueError(
                f"Token ids must be in 0..{self.config.vocabulary - 1}, but span "
                f"{ids.min()}..{ids.max()}. Use this model's own tokenizer."
            )
        return ids

    @jax.jit
    def _forward(self, tokens: Any, rows: Array | None, segment_ids: Array | None) -> Output:
        if segment_ids is None:
            segment_ids = jnp.zeros((tokens if rows is None else rows).shape[:2], jnp.int32)
        is_scanned = any(span.is_scanned for span in self.spans)
        model = self if is_scanned else replaced(self, residual=self.residual.unrolled())
        context = Context.of(segment_ids, tokens)
        stream, _, reported = model.embed(rows, context)
        for number, span in enumerate(self.spans):
            stream, span_stats = span(model.residual, stream, context)
            reported |= stats.under(f"spans.{number}", span_stats)
        return model.unembed(stream, context, reported)

    @part("embedding")
    def embed(
        self, rows: Activations | None, context: Context, cache: Cache = None
    ) -> tuple[Stream, Cache, Stats]:
        """Return the stream before the first layer. `rows` stand in for those of the table."""
        x = lookup(self.embedding[...], context.tokens) if rows is None else rows
        x, context = sharding.place(x.astype(self.dtype), "batch time _"), context.at(0, {})
        reported: Stats = {}
        if self.embedding_layer:
            x, cache, reported = apply(self.embedding_layer, x, context, cache)
            x = sharding.place(x.astype(self.dtype), "batch time _")
        stream = Stream(self.residual.start(x), context.shared)
        return stream, cache, stats.under("embedding_layer", reported)

    @part("residual")
    def unembed(self, stream: Stream, context: Context, reported: Stats) -> Output:
        """Return the output, from the stream after the last layer."""
        context = context.at(layers := self.config.layers, stream.shared)
        norm = self.final_norm_layer, self.final_norm, self.config.norm_eps
        _, hidden, of_input, of_norm = pre_norm(
            self.residual, stream.carry, 2 * layers, norm, context
        )
        own = stats.under("residual", of_input) | stats.under("final_norm_layer", of_norm)
        head = self.embedding[...].T if self.config.tie_embeddings else self.head[...]
        return Output(hidden, head.astype(self.dtype), reported | own, self.head_layer, context)

    def parts(self) -> dict[str, Module]:
        """Return all that the kinds have built, by dotted path."""
        nodes = nnx.iter_graph(self)
        return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, Module)}

    def updated_buffers(self, reported: Stats) -> dict[str, Array]:
        """Return every buffer that changes after a training step with these stats."""
        return {
            f"{path}.{name}": value
            for path, module in self.parts().items()
            for name, value in module.updated_buffers(stats.of(reported, path)).items()
        }
