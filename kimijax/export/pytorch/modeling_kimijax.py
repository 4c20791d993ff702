"""A Kimi-style decoder trained with kimijax, in plain PyTorch. Needs only torch and transformers.

This file holds the stack. layers_kimijax.py holds the token mixers and any other part that was
translated from JAX. Shapes: B batch, T time, D width.
"""

# ruff: noqa: RUF012 (transformers reads lists and dicts from class attributes)

import contextlib
import math
from dataclasses import field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .cache_kimijax import Inputs, Memory, States
from .common_kimijax import Context, RMSNorm, Translated, linear, matrix
from .feed_forward_kimijax import FEED_FORWARDS, Router
from .layers_kimijax import FLOAT32, MULTIPLES, PARTS
from .residual_kimijax import Sources, mixing_weights


class KimijaxConfig(PreTrainedConfig):
    """`mixers` and `feed_forwards` hold settings by name, and the orders name each layer's.

    `attn_res_sublayers` is the size of an Attention Residuals block, where a layer counts 2.
    `parts` holds the settings of an embedding, norm, residual or head that is not the plain one.
    """

    model_type = "kimijax"

    vocab_size: int = 257
    hidden_size: int = 64
    num_hidden_layers: int = 0
    mixers: dict = field(default_factory=dict)
    mixer_order: list = field(default_factory=list)
    feed_forwards: dict = field(default_factory=dict)
    feed_forward_order: list = field(default_factory=list)
    parts: dict = field(default_factory=dict)
    embedding_size: int | None = None
    attn_res_sublayers: int | None = None
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    use_cache: bool = True


def translated(config: KimijaxConfig, name: str, settings: dict | None) -> Any:
    """Build a part of layers_kimijax.py, or return None if it has no such part."""
    if (part := PARTS.get(name)) is None:
        return None
    if (settings, config.rms_norm_eps) != (part.settings, part.norm_eps):
        raise ValueError(
            f"The code of {name} was written for {part.settings} and an epsilon of "
            f"{part.norm_eps}. For other settings, import the model into kimijax and export it."
        )
    built = part()
    for key in built.state_dict():  # transformers initializes a tensor only through its holder.
        path, _, leaf = key.rpartition(".")
        moments = vars(built.get_submodule(path)).setdefault("initial_moments", {})
        moments[leaf] = part.initial.get(key, (0, config.initializer_range))
    return built


def norm(config: KimijaxConfig, name: str) -> nn.Module:
    own = translated(config, name, config.parts.get("norm"))
    return own or RMSNorm(config.hidden_size, config.rms_norm_eps)


def mixed_precision(weight: Tensor, x: Tensor) -> contextlib.AbstractContextManager:
    """With weights of 16 bits, products take those and the residual stream stays in float32."""
    if weight.itemsize != 2:
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, weight.dtype)


def run(owner: nn.Module, name: str, x: Tensor, context: Context, states: States | None) -> Tensor:
    """Call one of a module's parts."""
    if not isinstance(part := getattr(owner, name), Translated):
        return part(x)
    if states is None:
        return part(x.float(), context)
    return part(x.float(), context, through=partial(states.decode, f"{context.depth}.{name}", part))


class Layer(nn.Module):
    def __init__(self, config: KimijaxConfig, index: int) -> None:
        super().__init__()
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        mixer = config.mixers[config.mixer_order[index]]
        ffn = config.feed_forwards[config.feed_forward_order[index]]
        self.self_attention_res_proj, self.self_attention_res_norm = mixing_weights(config)
        self.input_layernorm: Any = norm(config, f"{name}.input_layernorm")
        self.self_attn = translated(config, f"{name}.self_attn", mixer)
        self.mlp_res_proj, self.mlp_res_norm = mixing_weights(config)
        self.post_attention_layernorm = norm(config, f"{name}.post_attention_layernorm")
        own = translated(config, f"{name}.mlp", ffn)
        self.mlp = own or FEED_FORWARDS[ffn["kind"]](width, eps, SimpleNamespace(**ffn))

    def forward(self, residual: Any, carry: Any, context: Context, states: States | None) -> Any:
        """Return the carry, and what is shared with later layers."""
        context = context.to(tree_flatten(carry)[0][0].device)
        index, dtype = 2 * context.depth, self.input_layernorm.weight.dtype
        x = run(self, "input_layernorm", residual.read(carry, index, context), context, states)
        carry = residual.write(carry, self.mix(x, context, states), index, context)
        x = residual.read(carry, index + 1, context)
        x = run(self, "post_attention_layernorm", x, context, states)
        x = x if isinstance(self.mlp, Translated) else x.to(dtype)
        y = run(self, "mlp", x, context, states).float()
        return residual.write(carry, y, index + 1, context), context.shared

    def mix(self, x: Tensor, context: Context, states: States | None) -> Tensor:
        """Run the mixer. A NaN would pass any mask, so it bypasses it, to its document's end."""
        if not context.is_packed:
            return run(self, "self_attn", x, context, states).float()
        is_finite = x.isfinite().all(-1)
        y = run(self, "self_attn", x.where(is_finite[..., None], 0), context, states).float()
        times = torch.arange(x.shape[1], device=x.device)
        spoilt = torch.where(is_finite, -1, times).cummax(1).values
        return y.masked_fill((spoilt >= times - context.positions)[..., None], math.nan)


class KimijaxPreTrainedModel(PreTrainedModel):
    config: KimijaxConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Layer"]
    _skip_keys_device_placement = ["cache"]
    _keep_in_fp32_modules_strict = ["e_score_correction_bias", *FLOAT32]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Router):
            init.normal_(module.weight, std=self.config.initializer_range)
            init.zeros_(module.e_score_correction_bias)
        for name, moments in getattr(module, "initial_moments", {}).items():
            init.normal_(getattr(module, name), *moments)


class KimijaxModel(KimijaxPreTrainedModel):
    has_states = MULTIPLES["decode"] is not None  # Otherwise each call computes all tokens again.

    def __init__(self, config: KimijaxConfig) -> None:
        super().__init__(config)
        size = config.embedding_size or config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, size)
        for name in ("embedding", "residual"):
            setattr(self, name, translated(config, f"model.{name}", config.parts.get(name)))
        self.layers = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))
        self.output_attn_res_proj, self.output_attn_res_norm = mixing_weights(config)
        self.norm = norm(config, "model.norm")
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if kwargs.get("output_attentions") or kwargs.get("output_router_logits"):
            raise ValueError("This model returns neither attention maps nor router logits.")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.get("past_key_values") if cache is None else cache  # its older name
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        # A caller who brings no cache may never use one, so its states are left to the next call.
        decodes = cache is not None and self.has_states
        cache = DynamicCache() if use_cache and cache is None else cache
        memory = None if cache is None else Memory.of(cache)
        past = 0 if memory is None else memory.get_seq_length()
        inputs = Inputs.of(x, input_ids, past, attention_mask, position_ids)
        inputs = inputs if memory is None else memory.add(inputs)
        if past and attention_mask is not None and (attention_mask.bool() != inputs.is_real).any():
            raise ValueError("attention_mask must not change for the tokens that are cached.")
        keeps_all = bool(output_hidden_states)
        if memory is not None and decodes and not inputs.is_packed:
            hidden = self.decode(inputs, past, memory, keeps_all)
        else:
            arranged = inputs.arranged(MULTIPLES["forward"])
            hidden = [each[:, past:] for each in self.stack(*arranged, None, keeps_all)]
        return BaseModelOutputWithPast(hidden[-1], cache, tuple(hidden) if keeps_all else None)

    def decode(self, inputs: Inputs, past: int, memory: Memory, keeps_all: bool) -> list[Tensor]:
        """Go on from the latest snapshot. After several tokens, some may be taken back."""
        multiple, length = MULTIPLES["decode"], inputs.tokens.shape[1]
        seen = max(memory.snapshots, default=0)
        before = States(memory.snapshots[seen].caches if seen else {})
        if seen < past:
            self.stack(*inputs.arranged(multiple, seen, past), before, False)
        hidden = self.stack(
            *inputs.arranged(multiple, past), after := States(before.caches), keeps_all
        )
        memory.snapshots = {past: before, length: after} if length > past + 1 else {length: after}
        return hidden

    def stack(
        self, x: Tensor, context: Context, restore: Any, states: States | None, keeps_all: bool
    ) -> list[Tensor]:
        """Return the last hidden states, and with `keeps_all` each layer's input before them."""
        residual: Any = self.residual or Sources(self.config.attn_res_sublayers, self.readers())
        with mixed_precision(table := self.embed_tokens.weight, x):
            x = run(self, "embedding", x, context, states) if self.embedding else x
            carry, shared, hidden = residual.start(x.float(), context), context.shared, []
            for depth, layer in enumerate(self.layers):
                context = replace(context, depth=depth, shared=shared)
                if keeps_all:
                    is_own = self.residual is not None
                    hidden.append(residual.read(carry, 2 * depth, context) if is_own else carry[-1])
                if self.gradient_checkpointing and self.training and states is None:
                    carry, shared = self.checkpointed(layer, residual, carry, context)
                else:
                    carry, shared = layer(residual, carry, context, states)
            context = replace(context, depth=len(self.layers), shared=shared)
            context = context.to(tree_flatten(carry)[0][0].device)
            x = run(self, "norm", residual.read(carry, 2 * context.depth, context), context, states)
        return [restore(each).to(table.dtype) for each in (*hidden, x)]

    def readers(self) -> list[tuple[Any, Any]]:
        owners = [(layer, name) for layer in self.layers for name in ("self_attention", "mlp")]
        return [
            (getattr(owner, f"{name}_res_proj"), getattr(owner, f"{name}_res_norm"))
            for owner, name in (*owners, (self, "output_attn"))
        ]

    def checkpointed(self, layer: nn.Module, residual: Any, carry: Any, context: Context) -> Any:
        """A reentrant checkpoint follows only the tensors that go in and come out on their own."""
        (tensors, structure), found = tree_flatten((carry, context.shared)), []

        def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
            carry, shared = tree_unflatten(tensors, structure)
            results = tree_flatten(layer(residual, carry, replace(context, shared=shared), None))
            found.append(results[1])
            return tuple(results[0])

        checkpoint: Any = self._gradient_checkpointing_func
        return tree_unflatten(checkpoint(flat, *tensors), found[0])


class KimijaxForCausalLM(KimijaxPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: KimijaxConfig) -> None:
        super().__init__(config)
        self.model = KimijaxModel(config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)
        self.head = translated(config, "head", config.parts.get("head"))
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        kwargs["return_dict"] = True
        out = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs
        )
        x = out.last_hidden_state[:, -logits_to_keep:]
        with mixed_precision(self.model.embed_tokens.weight, x):
            logits = self.head(x.float(), matrix(self.lm_head)) if self.head else self.lm_head(x)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, out.cache, out.hidden_states)
