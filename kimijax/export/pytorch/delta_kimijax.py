"""The gated delta rule of Kimi Delta Attention (arXiv 2510.26692), and its short convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 32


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


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    segment_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Take q, k, v and the log decay g as [B, T, H, dim], and clear the state between documents."""
    if state is None:
        state = q.new_zeros(len(q), *q.shape[2:], v.shape[-1], dtype=torch.float32)
    if segment_ids is not None:
        begins = segment_ids.diff(prepend=segment_ids[:, :1]) != 0
        g = g.masked_fill(begins[..., None, None], -torch.inf)
    inputs = (x.transpose(1, 2) for x in (q, k, v, g, beta[..., None]))
    y, state = delta_rule(state.float(), *inputs)
    return y.transpose(1, 2), state


def short_conv(x: Tensor, taps: Tensor, positions: Tensor) -> Tensor:
    """A causal depthwise convolution within documents. The last tap is the current token's."""
    y = x.float() * taps[-1]
    for back in range(1, min(len(taps), x.shape[1])):
        earlier = F.pad(x[:, :-back], (0, 0, back, 0))
        y = y + taps[-1 - back] * earlier.where(positions[..., None] >= back, 0)
    return y


def shift(x: Tensor, steps: int, segment_ids: Tensor) -> Tensor:
    """Give each token the value from `steps` later in its document, or zero."""
    source = torch.arange(x.shape[1], device=x.device) + steps
    is_own = (source >= 0) & (source < x.shape[1]) & (segment_ids.roll(-steps, 1) == segment_ids)
    return x.roll(-steps, 1).where(is_own.view(*is_own.shape, *[1] * (x.ndim - 2)), x.new_zeros(()))


def carry_over(tail: Tensor, x: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Prepend the cached tokens to `x`. Also return as many of the last that are not padding."""
    joined = torch.cat([tail.to(x.dtype), x], 1)
    places = real.sum(1, keepdim=True) + torch.arange(tail.shape[1], device=x.device)
    return joined, joined[torch.arange(len(x), device=x.device)[:, None], places]
