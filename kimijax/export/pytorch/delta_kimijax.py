"""Kimi Delta Attention (arXiv 2510.26692) and its variants, for modeling_kimijax.py."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from .common_kimijax import Context, RMSNorm, linear, split_heads

CHUNK = 32
# The parts of plain KDA, and those that each variant replaces. `g_min` bounds the log decay.
PARTS: dict[str, dict] = {
    "kda": {"per_head_decay": False, "g_min": None, "gate": "low_rank", "activation": F.sigmoid},
    "gdn": {"per_head_decay": True},
    "kda_no_conv": {"conv_size": 0},
    "kda_no_gate": {"gate": None},
    "kda_silu_gate": {"activation": F.silu},
    "kda_full_gate": {"gate": "full_rank"},
    "kda_bounded": {},
    "kda_k3": {"gate": "full_rank"},
}


def delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Run a chunk of S = exp(g) S;  S += beta k (v - k S);  o = q S at once (equations 6 to 9).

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
    """Run `delta_chunk` over any length. To save memory, the backward pass recomputes chunks."""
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


class ShortConvolution(nn.Module):
    """A causal depthwise convolution. Its last tap is the current token's."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, size))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """Convolve [B, channels, past + T]. No tap reaches before the start of its document."""
        size, time = self.weight.shape[-1], positions.shape[1]
        windows = F.pad(x, (size - 1, 0)).unfold(-1, size, 1)[:, :, -time:]
        inside = positions[:, None, :, None] >= torch.arange(size - 1, -1, -1, device=x.device)
        return (windows * inside * self.weight).sum(-1).mT


class KDA(nn.Module):
    def __init__(self, width: int, eps: float, settings: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.settings = s = SimpleNamespace(**PARTS["kda"] | PARTS[settings.kind] | vars(settings))
        self.index, inner = index, s.heads * s.head_dim
        self.q_proj, self.k_proj, self.v_proj = (linear(width, inner) for _ in range(3))
        self.A_log = nn.Parameter(torch.empty(1, 1, s.heads, 1, dtype=torch.float32))
        self.b_proj = linear(width, s.heads)
        self.o_norm = RMSNorm(s.head_dim, eps)
        self.o_proj = linear(inner, width)
        if s.conv_size:
            convs = (ShortConvolution(inner, s.conv_size) for _ in "qkv")
            self.q_conv1d, self.k_conv1d, self.v_conv1d = convs
        if s.per_head_decay:
            self.f_proj = linear(width, s.heads)
        else:
            self.f_a_proj, self.f_b_proj = linear(width, s.head_dim), linear(s.head_dim, inner)
        decays = s.heads if s.per_head_decay else inner
        self.dt_bias = nn.Parameter(torch.empty(decays, dtype=torch.float32))
        if s.gate == "low_rank":
            self.g_a_proj, self.g_b_proj = linear(width, s.head_dim), linear(s.head_dim, inner)
        elif s.gate == "full_rank":
            self.g_proj = linear(width, inner)

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> Tensor:
        s = self.settings
        x = x * context.is_real[..., None]
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1).mT
        state = x.new_zeros(len(x), s.heads, s.head_dim, s.head_dim, dtype=torch.float32)
        if cache is not None:
            if (saved := cache.get_recurrent_state(self.index)) is not None:
                state = saved.to(torch.float32, copy=True)
            # transformers' cache expects a convolution's state beside each recurrent one.
            qkv = cache.update_conv_state(qkv, self.index, conv_kernel_size=s.conv_size or 1)
        if s.conv_size:
            convs = zip((self.q_conv1d, self.k_conv1d, self.v_conv1d), qkv.chunk(3, 1), strict=True)
            features = [conv(z, context.positions) for conv, z in convs]
        else:
            features = [z[..., -x.shape[1] :].mT for z in qkv.chunk(3, 1)]
        q, k, v = (split_heads(F.silu(z), s.heads) for z in features)
        z = self.f_proj(x) if s.per_head_decay else self.f_b_proj(self.f_a_proj(x))
        z, a = split_heads(z.float() + self.dt_bias, s.heads), self.A_log.float().exp()
        a = a.view(-1, 1, 1)
        g = s.g_min * (a * z).sigmoid() if s.g_min else -a * F.softplus(z)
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
        if s.gate:
            gate = self.g_proj(x) if s.gate == "full_rank" else self.g_b_proj(self.g_a_proj(x))
            y = y * s.activation(gate)
        return self.o_proj(y)


DELTA_RULES = dict.fromkeys(PARTS, KDA)
