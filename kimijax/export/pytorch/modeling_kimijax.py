"""A Kimi-style decoder trained with kimijax, in plain PyTorch. Needs only torch and transformers.

Each layer is a token mixer (KDA, MLA or GQA) and a feed-forward (dense or a mixture of experts),
joined by plain residuals or by Attention Residuals. Shapes: B batch, T time, H heads, D width.
"""

# ruff: noqa: RUF012 (transformers reads lists and dicts from class attributes)

import math
from dataclasses import field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

CHUNK = 32
LATENT_EPS = 1e-6  # of MLA's two inner norms, whatever rms_norm_eps says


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


class Context(NamedTuple):
    positions: Tensor  # [B, T]; 0 begins a document
    is_real: Tensor  # [B, T]; false on padding
    visible: Tensor | None  # [B, 1, T, keys]; None if plainly causal


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.eps).to(x.dtype)


# Softmax attention


def rope_frequencies(rope: dict, dim: int) -> Tensor:
    """Plain RoPE, or with its slow pairs slowed further by YaRN's rule or Llama 3's."""
    pairs = torch.arange(dim // 2, dtype=torch.float64)
    plain = rope["theta"] ** (-2 * pairs / dim)
    if rope["kind"] == "rope":
        return plain
    turns = rope["original_length"] / (2 * math.pi)
    if rope["kind"] == "yarn":
        low = max(math.floor(dim / 2 * math.log(turns / rope["beta_fast"], rope["theta"])), 0)
        high = min(math.ceil(dim / 2 * math.log(turns / rope["beta_slow"], rope["theta"])), dim - 1)
        slowed = (pairs - low) / (high - low or 1e-3)
    else:
        slowed = (rope["high_turns"] - turns * plain) / (rope["high_turns"] - rope["low_turns"])
    return torch.lerp(plain, plain / rope["factor"], slowed.clamp(0, 1))


def yarn_magnitude(rope: dict | None, strength: str) -> float:
    if rope is None or rope["kind"] != "yarn":
        return 1.0
    return 1 + 0.1 * rope[strength] * math.log(rope["factor"])


def rotate(x: Tensor, positions: Tensor, rope: dict | None, interleaved: bool) -> Tensor:
    """Rotate [B, H, T, dim]. Pair i is channels (2i, 2i + 1), or else (i, i + dim / 2)."""
    if rope is None:
        return x
    angles = positions[:, None, :, None] * rope_frequencies(rope, x.shape[-1]).float().to(x.device)
    amplitude = yarn_magnitude(rope, "mscale") / yarn_magnitude(rope, "mscale_all_dim")
    cos, sin = amplitude * angles.cos(), amplitude * angles.sin()
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[B, T, H * dim] to [B, H, T, dim]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, gain: float = 1.0) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale = gain * q.shape[-1] ** -0.5
    y = F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, scale=scale)
    return y.transpose(1, 2).flatten(2)


class GQA(nn.Module):
    """Grouped-query attention (arXiv 2305.13245)."""

    def __init__(self, config: KimijaxConfig, settings: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.settings = s = settings
        self.index = index
        width, self.kv_heads = config.hidden_size, s.heads // s.group_size
        self.q_proj = linear(width, s.heads * s.head_dim)
        self.k_proj = linear(width, self.kv_heads * s.head_dim)
        self.v_proj = linear(width, self.kv_heads * s.head_dim)
        self.o_proj = linear(s.heads * s.head_dim, width)

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> Tensor:
        q = split_heads(self.q_proj(x), self.settings.heads)
        k, v = (split_heads(project(x), self.kv_heads) for project in (self.k_proj, self.v_proj))
        q, k = (rotate(z, context.positions, self.settings.rope, interleaved=False) for z in (q, k))
        if cache is not None:
            k, v = cache.update(k, v, self.index)
        return self.o_proj(attend(q, k, v, context.visible))


class MLA(nn.Module):
    """Multi-head latent attention (arXiv 2405.04434). Only the latent and shared key are cached."""

    def __init__(self, config: KimijaxConfig, settings: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.settings = s = settings
        self.index = index
        width, queries = config.hidden_size, s.heads * (s.content_dim + s.shared_dim)
        if s.q_rank:
            self.q_a_proj = linear(width, s.q_rank)
            self.q_a_layernorm = RMSNorm(s.q_rank, LATENT_EPS)
            self.q_b_proj = linear(s.q_rank, queries)
        else:
            self.q_proj = linear(width, queries)
        self.kv_a_proj_with_mqa = linear(width, s.kv_rank + s.shared_dim)
        self.kv_a_layernorm = RMSNorm(s.kv_rank, LATENT_EPS)
        self.kv_b_proj = linear(s.kv_rank, s.heads * (s.content_dim + s.value_dim))
        self.o_proj = linear(s.heads * s.value_dim, width)

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> Tensor:
        s = self.settings
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if s.q_rank else self.q_proj(x)
        q_content, q_shared = split_heads(q, s.heads).split([s.content_dim, s.shared_dim], -1)
        latent, k_shared = self.kv_a_proj_with_mqa(x)[:, None].split([s.kv_rank, s.shared_dim], -1)
        latent = self.kv_a_layernorm(latent)
        q_shared = rotate(q_shared, context.positions, s.rope, interleaved=True)
        k_shared = rotate(k_shared, context.positions, s.rope, interleaved=True)
        if cache is not None:
            latent, k_shared = cache.update(latent, k_shared, self.index)
        kv = split_heads(self.kv_b_proj(latent[:, 0]), s.heads)
        k_content, v = kv.split([s.content_dim, s.value_dim], -1)
        q = torch.cat([q_content, q_shared], -1)
        k = torch.cat([k_content, k_shared.expand(-1, s.heads, -1, -1)], -1)
        gain = yarn_magnitude(s.rope, "mscale_all_dim") ** 2
        return self.o_proj(attend(q, k, v, context.visible, gain))


# Kimi Delta Attention (arXiv 2510.26692)


def delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """A few steps of S = exp(g) S;  S += beta k (v - k S);  o = q S, all at once (equations 6-9).

    Log decays are only ever added, never subtracted, so any g <= 0 is safe, even minus infinity.
    """
    later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril(-1)
    # between[i, j] is the decay from step j to step i, and since_start[i] that from the state.
    between = torch.where(later[..., None], g[..., None, :], 0).cumsum(2).exp()
    since_start = g.cumsum(2).exp()
    decayed_keys = between * k[:, :, None]
    kk, qk = (decayed_keys @ torch.stack([k, q], -1)).unbind(-1)
    errors = beta * (v - (k * since_start) @ state)
    written = torch.linalg.solve_triangular(
        beta * kk.tril(-1), errors, upper=False, unitriangular=True
    )
    out = (q * since_start) @ state + qk.tril() @ written
    return out, since_start[:, :, -1, :, None] * state + decayed_keys[:, :, -1].mT @ written


def delta_rule(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """`delta_chunk` over any length. The backward pass recomputes each chunk, to save memory."""
    outputs = []
    with torch.autocast(state.device.type, enabled=False):
        for chunk in zip(*(x.float().split(CHUNK, 2) for x in inputs), strict=True):
            if torch.is_grad_enabled():
                out, state = checkpoint(delta_chunk, state, *chunk, use_reentrant=False)
            else:
                out, state = delta_chunk(state, *chunk)
            outputs.append(out)
    return torch.cat(outputs, 2), state


def l2_norm(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)


class Taps(nn.Module):
    """The weights of a causal depthwise convolution. The last tap is the current token's."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, size))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x` is [B, channels, past + T]. No tap reaches before the start of its document."""
        size, time = self.weight.shape[-1], positions.shape[1]
        windows = F.pad(x, (size - 1, 0)).unfold(-1, size, 1)[:, :, -time:]
        inside = positions[:, None, :, None] >= torch.arange(size - 1, -1, -1, device=x.device)
        return (windows * inside * self.weight).sum(-1).mT


class KDA(nn.Module):
    def __init__(self, config: KimijaxConfig, settings: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.settings = s = settings
        self.index = index
        width, inner = config.hidden_size, s.heads * s.head_dim
        self.q_proj, self.k_proj, self.v_proj = (linear(width, inner) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (Taps(inner, s.conv_size) for _ in range(3))
        self.f_a_proj, self.f_b_proj = linear(width, s.head_dim), linear(s.head_dim, inner)
        self.A_log = nn.Parameter(torch.empty(1, 1, s.heads, 1, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(inner, dtype=torch.float32))
        self.b_proj = linear(width, s.heads)
        self.g_a_proj, self.g_b_proj = linear(width, s.head_dim), linear(s.head_dim, inner)
        self.o_norm = RMSNorm(s.head_dim, config.rms_norm_eps)
        self.o_proj = linear(inner, width)

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> Tensor:
        s = self.settings
        x = x * context.is_real[..., None]
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1).mT
        state = x.new_zeros(len(x), s.heads, s.head_dim, s.head_dim, dtype=torch.float32)
        if cache is not None:
            if (saved := cache.get_recurrent_state(self.index)) is not None:
                state = saved.to(torch.float32, copy=True)
            qkv = cache.update_conv_state(qkv, self.index, conv_kernel_size=s.conv_size)
        convs = self.q_conv1d, self.k_conv1d, self.v_conv1d
        q, k, v = (
            split_heads(F.silu(conv(z, context.positions)), s.heads)
            for conv, z in zip(convs, qkv.chunk(3, 1), strict=True)
        )
        step = F.softplus(self.f_b_proj(self.f_a_proj(x)).float() + self.dt_bias)
        g = -self.A_log.float().exp().view(-1, 1, 1) * split_heads(step, s.heads)
        g = g.masked_fill(context.positions[:, None, :, None] == 0, -math.inf)  # forget it all
        beta = split_heads(self.b_proj(x).float().sigmoid(), s.heads)
        inputs = l2_norm(q) * s.head_dim**-0.5, l2_norm(k), v, g, beta
        # Speculative decoding may take tokens back, and then needs the state after each one.
        stepwise = cache is not None and getattr(cache.layers[self.index], "record_past", False)
        outputs = []
        for piece in zip(*(z.split(1 if stepwise else x.shape[1], 2) for z in inputs), strict=True):
            y, state = delta_rule(state, *piece)
            outputs.append(y)
            if cache is not None:
                cache.update_recurrent_state(state, self.index)
        y = self.o_norm(torch.cat(outputs, 2)).transpose(1, 2).flatten(2).to(x.dtype)
        return self.o_proj(y * self.g_b_proj(self.g_a_proj(x)).sigmoid())


# Feed-forwards


class MLP(nn.Module):
    def __init__(self, width: int, settings: SimpleNamespace, copies: int = 1) -> None:
        super().__init__()
        hidden = copies * settings.hidden
        self.gate_proj, self.up_proj = linear(width, hidden), linear(width, hidden)
        self.down_proj = linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Router(nn.Module):
    """Sigmoid scores (arXiv 2412.19437). The bias steers the choice but not the weights."""

    def __init__(self, width: int, settings: SimpleNamespace) -> None:
        super().__init__()
        self.settings = settings
        self.weight = nn.Parameter(torch.empty(settings.experts, width))
        self.e_score_correction_bias = nn.Buffer(torch.zeros(settings.experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits [N, experts], then the weights and the choices [N, top_k]."""
        s = self.settings
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.weight.float())
        biased = logits.detach().sigmoid() + self.e_score_correction_bias
        if s.groups > 1:
            grouped = biased.unflatten(-1, (s.groups, -1))
            merit = grouped.topk(2).values.sum(-1)
            kept = F.one_hot(merit.topk(s.top_groups).indices, s.groups).any(-2)
            biased = grouped.masked_fill(~kept[..., None], -math.inf).flatten(1)
        choices = biased.topk(s.top_k).indices
        weights = logits.sigmoid().gather(1, choices)
        return logits, s.scale * weights / (weights.sum(-1, keepdim=True) + 1e-20), choices


class MoE(nn.Module):
    def __init__(self, width: int, settings: SimpleNamespace) -> None:
        super().__init__()
        self.gate = Router(width, settings)
        self.experts = nn.ModuleList(MLP(width, settings) for _ in range(settings.experts))
        self.shared_experts = MLP(width, settings, settings.shared) if settings.shared else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        _, weights, choices = self.gate(tokens)
        order = choices.flatten().argsort()
        loads = choices.flatten().bincount(minlength=len(self.experts)).tolist()
        groups = tokens[order // choices.shape[1]].split(loads)
        # In training an idle expert still runs, since data parallelism expects every gradient.
        pairs = zip(self.experts, groups, strict=True)
        rows = torch.cat([expert(group) for expert, group in pairs if len(group) or self.training])
        routed = rows[order.argsort()].unflatten(0, choices.shape) * weights[..., None]
        y = routed.sum(1).to(x.dtype).view_as(x)
        return y if self.shared_experts is None else y + self.shared_experts(x)


# The residual stream: a stack [sources, B, T, D]. With plain residuals it holds one running sum.
# With Attention Residuals (arXiv 2603.15031) it holds the embedding, then each block's sum.


def mixing_weights(config: KimijaxConfig) -> tuple[nn.Linear | None, RMSNorm | None]:
    """One reader's query and key norm."""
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
        mixer = SimpleNamespace(**config.mixers[config.mixer_order[index]])
        ffn = SimpleNamespace(**config.feed_forwards[config.feed_forward_order[index]])
        self.self_attention_res_proj, self.self_attention_res_norm = mixing_weights(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = {"kda": KDA, "mla": MLA, "gqa": GQA}[mixer.kind](config, mixer, index)
        self.mlp_res_proj, self.mlp_res_norm = mixing_weights(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = {"mlp": MLP, "moe": MoE}[ffn.kind](config.hidden_size, ffn)

    def forward(self, sources: Tensor, context: Context, cache: Cache | None = None) -> Tensor:
        x = read(sources, self.self_attention_res_proj, self.self_attention_res_norm)
        y = self.self_attn(self.input_layernorm(x), context, cache)
        sources = write(sources, y, 2 * self.index, self.block_size)
        x = read(sources, self.mlp_res_proj, self.mlp_res_norm)
        y = self.mlp(self.post_attention_layernorm(x))
        return write(sources, y, 2 * self.index + 1, self.block_size)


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
        if isinstance(module, Taps | Router):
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
