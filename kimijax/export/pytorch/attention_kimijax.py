"""Softmax attention, for modeling_kimijax.py."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from .common_kimijax import Context, RMSNorm, linear, split_heads

LATENT_EPS = 1e-6  # of MLA's two inner norms, whatever rms_norm_eps says


def rope_frequencies(rope: dict, dim: int) -> Tensor:
    """Return RoPE's frequencies, of which YaRN's rule or Llama 3's lowers the lowest."""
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


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale_factor: float = 1.0
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale = scale_factor * q.shape[-1] ** -0.5
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return y.transpose(1, 2).flatten(2)


class GQA(nn.Module):
    """Grouped-query attention (arXiv 2305.13245): several queries share a key and a value."""

    def __init__(self, width: int, eps: float, settings: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.settings = s = settings
        self.index = index
        self.kv_heads = s.heads // s.group_size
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
        return self.o_proj(attend(q, k, v, context.mask))


class MLA(nn.Module):
    """Multi-head latent attention (arXiv 2405.04434), which caches only c and k_rope:

        c = RMSNorm(W_dkv x)        k_rope = RoPE(W_kr x)        [k_nope, v] = W_ukv c
        y = W_o Attention([q_nope, RoPE(q_rope)], [k_nope, k_rope], v)

    Kimi K3's gated MLA multiplies by sigmoid(W_g x) before W_o (arXiv 2607.24653, equation 7).
    """

    def __init__(self, width: int, eps: float, settings: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.settings = s = settings
        self.index = index
        queries = s.heads * (s.content_dim + s.shared_dim)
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
        self.g_proj = linear(width, s.heads * s.value_dim) if s.kind == "gated_mla" else None

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> Tensor:
        s = self.settings
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if s.q_rank else self.q_proj(x)
        q_nope, q_rope = split_heads(q, s.heads).split([s.content_dim, s.shared_dim], -1)
        latent, k_rope = self.kv_a_proj_with_mqa(x)[:, None].split([s.kv_rank, s.shared_dim], -1)
        latent = self.kv_a_layernorm(latent)
        interleaved = getattr(s, "interleaved", True)
        q_rope = rotate(q_rope, context.positions, s.rope, interleaved)
        k_rope = rotate(k_rope, context.positions, s.rope, interleaved)
        if cache is not None:
            latent, k_rope = cache.update(latent, k_rope, self.index)
        kv = split_heads(self.kv_b_proj(latent[:, 0]), s.heads)
        k_nope, v = kv.split([s.content_dim, s.value_dim], -1)
        q = torch.cat([q_nope, q_rope], -1)
        k = torch.cat([k_nope, k_rope.expand(-1, s.heads, -1, -1)], -1)
        scale_factor = yarn_magnitude(s.rope, "mscale_all_dim") ** 2
        y = attend(q, k, v, context.mask, scale_factor)
        return self.o_proj(y if self.g_proj is None else y * self.g_proj(x).sigmoid())


ATTENTIONS = {"gqa": GQA, "mla": MLA, "gated_mla": MLA}
