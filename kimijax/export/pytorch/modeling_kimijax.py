"""A Kimi-style decoder trained with kimijax, in plain PyTorch. Needs only torch and transformers.

Each layer is a token mixer (KDA, MLA or GQA) and a feed-forward (dense or a mixture of experts),
joined by plain residuals or by Attention Residuals. Shapes: B batch, T time, H heads, D width.
"""

# ruff: noqa: RUF012 (transformers reads lists and dicts from class attributes)

import math
from dataclasses import field
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .attention_kimijax import ATTENTIONS
from .common_kimijax import Context, RMSNorm, linear
from .delta_kimijax import DELTA_RULES, KDA, ShortConvolution
from .feed_forward_kimijax import FEED_FORWARDS, Router


class KimijaxConfig(PreTrainedConfig):
    """`mixers` and `feed_forwards` hold settings by name, and the orders name each layer's.

    `attn_res_sublayers` is the size of an Attention Residuals block, where a layer counts 2.
    None means plain residuals. `layer_types` tells transformers which cache each layer needs.
    """

    model_type = "kimijax"

    vocab_size: int = 257
    hidden_size: int = 64
    num_hidden_layers: int = 0
    mixers: dict = field(default_factory=dict)
    mixer_order: list = field(default_factory=list)
    feed_forwards: dict = field(default_factory=dict)
    feed_forward_order: list = field(default_factory=list)
    layer_types: list | None = None
    attn_res_sublayers: int | None = None
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    use_cache: bool = True


# The residual stream: a stack [sources, B, T, D]. With plain residuals it holds one running sum.
# With Attention Residuals (arXiv 2603.15031) it holds the embedding, then each block's sum.


def mixing_weights(config: KimijaxConfig) -> tuple[nn.Linear | None, RMSNorm | None]:
    """Return the query and the key norm with which one sublayer reads the residual stream."""
    if not config.attn_res_sublayers:
        return None, None
    return linear(config.hidden_size, 1), RMSNorm(config.hidden_size, config.rms_norm_eps)


def read(sources: Tensor, query: nn.Linear | None, key_norm: RMSNorm | None) -> Tensor:
    if query is None or key_norm is None:
        return sources[0]
    exact = sources.float()
    logits = (key_norm(exact) * query.weight.float()).sum(-1, keepdim=True)
    return (logits.softmax(0) * exact).sum(0).to(sources.dtype)


def write(sources: Tensor, y: Tensor, sublayer: int, block_size: int | None) -> Tensor:
    if block_size and sublayer % block_size == 0:
        return torch.cat([sources, y[None].to(sources.dtype)])
    return torch.cat([sources[:-1], sources[-1:] + y])


class Layer(GradientCheckpointingLayer):
    def __init__(self, config: KimijaxConfig, index: int) -> None:
        super().__init__()
        self.index, self.block_size = index, config.attn_res_sublayers
        width, eps = config.hidden_size, config.rms_norm_eps
        mixer = SimpleNamespace(**config.mixers[config.mixer_order[index]])
        ffn = SimpleNamespace(**config.feed_forwards[config.feed_forward_order[index]])
        self.self_attention_res_proj, self.self_attention_res_norm = mixing_weights(config)
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = (ATTENTIONS | DELTA_RULES)[mixer.kind](width, eps, mixer, index)
        self.mlp_res_proj, self.mlp_res_norm = mixing_weights(config)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp = FEED_FORWARDS[ffn.kind](width, eps, ffn)

    def forward(self, sources: Tensor, context: Context, cache: Cache | None = None) -> Tensor:
        x = read(sources, self.self_attention_res_proj, self.self_attention_res_norm)
        y = self.mix(self.input_layernorm(x), context, cache)
        sources = write(sources, y, 2 * self.index, self.block_size)
        x = read(sources, self.mlp_res_proj, self.mlp_res_norm)
        y = self.mlp(self.post_attention_layernorm(x))
        return write(sources, y, 2 * self.index + 1, self.block_size)

    def mix(self, x: Tensor, context: Context, cache: Cache | None) -> Tensor:
        """Run the mixer. A NaN would pass any mask, so it bypasses it, to its document's end."""
        if context.mask is None:
            return self.self_attn(x, context, cache)
        is_finite = x.isfinite().all(-1)
        y = self.self_attn(x.where(is_finite[..., None], 0), context, cache)
        times = torch.arange(x.shape[1], device=x.device)
        begun = torch.where(context.positions == 0, times, 0).cummax(1).values
        spoilt = torch.where(is_finite | ~context.is_real, -1, times).cummax(1).values
        return y.masked_fill((spoilt >= begun)[..., None], math.nan)


def make_context(x: Tensor, past: int, mask: Tensor | None, positions: Tensor | None) -> Context:
    """Padding is where `mask` is 0. Packed documents are told apart by positions that restart."""
    batch, time = x.shape[:2]
    if mask is None:
        mask = x.new_ones(batch, past + time)
    if not isinstance(mask, Tensor) or mask.shape != (batch, past + time):
        raise ValueError("attention_mask must be [batch, cached + new tokens], the cache dynamic.")
    is_real = mask.bool()
    if positions is None:
        positions = (is_real.cumsum(1) - 1).clamp(min=0)[:, past:]
    positions = positions.expand(batch, time)
    documents = F.pad((positions == 0).cumsum(1), (past, 0))
    if not past and is_real.all() and (documents == documents[:, :1]).all():
        return Context(positions, is_real, None)
    keys = torch.arange(past + time, device=x.device)
    queries = keys[past:, None]
    same_document = documents[:, past:, None] == documents[:, None]
    # Padding sees itself, so that no softmax is empty.
    visible = (keys <= queries) & same_document & (is_real[:, None] | (keys == queries))
    return Context(positions, is_real[:, past:], visible[:, None])


class KimijaxPreTrainedModel(PreTrainedModel):
    config: KimijaxConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Layer"]
    _skip_keys_device_placement = ["cache"]
    _keep_in_fp32_modules_strict = ["e_score_correction_bias", "A_log", "dt_bias"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ShortConvolution | Router):
            init.normal_(module.weight, std=self.config.initializer_range)
        if isinstance(module, Router):
            init.zeros_(module.e_score_correction_bias)
        if isinstance(module, KDA):
            init.uniform_(module.A_log, 0, math.log(16))
            init.uniform_(module.dt_bias, math.log(1e-3), math.log(1e-1))


class KimijaxModel(KimijaxPreTrainedModel):
    def __init__(self, config: KimijaxConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))
        self.output_attn_res_proj, self.output_attn_res_norm = mixing_weights(config)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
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
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        past = 0 if cache is None else int(cache.get_seq_length())
        context = make_context(x, past, attention_mask, position_ids)
        sources, hidden = x[None], []
        for layer in self.layers:
            hidden += [sources[-1]] if output_hidden_states else []
            sources = layer(sources, context=context, cache=cache)
        x = self.norm(read(sources, self.output_attn_res_proj, self.output_attn_res_norm))
        return BaseModelOutputWithPast(x, cache, (*hidden, x) if output_hidden_states else None)


class KimijaxForCausalLM(KimijaxPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: KimijaxConfig) -> None:
        super().__init__(config)
        self.model = KimijaxModel(config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)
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
        logits = self.lm_head(out.last_hidden_state[:, -logits_to_keep:])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, out.cache, out.hidden_states)
