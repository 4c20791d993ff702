"""Softmax attention, RoPE and the KV cache. Shapes: B batch, T time, H heads, G key heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate(
    x: Tensor, positions: Tensor, frequencies: Tensor, amplitude: float, interleaved: bool
) -> Tensor:
    """Rotate [B, T, H, dim]. Pair i is channels (2i, 2i + 1), or else (i, i + dim / 2)."""
    angles = positions[..., None, None] * frequencies
    cos, sin = amplitude * angles.cos(), amplitude * angles.sin()
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pairs = [a * cos - b * sin, a * sin + b * cos]
    return (torch.stack(pairs, -1).flatten(-2) if interleaved else torch.cat(pairs, -1)).to(x.dtype)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    dtype = _narrow(q)
    y = F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), mask, **options)
    return y.to(q.dtype)


def _narrow(x: Tensor) -> torch.dtype:
    """Return the dtype that products with x take."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    window: list[int] | None = None,
) -> Tensor:
    """Attend from q [B, T, H, dim] to k and v [B, S, G, dim], where `mask` [B, H, T, S] is true.

    `window` is how far a query sees back and ahead. As in JAX,
    a query that sees nothing gets the mean of all values.
    """
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if window or (is_causal and (mask is not None or bias is not None)):
        back, ahead = window or (q.shape[2], 0)
        band = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        band = band.triu(-back).tril(0 if is_causal else ahead)
        mask, is_causal = band if mask is None else mask & band, False
    both: Any = mask if bias is None else bias if mask is None else bias.where(mask, -torch.inf)
    if bias is None:
        y = _fused(q, k, v, both, is_causal=is_causal, scale=scale)
    else:  # In 16 bits, a bias that grows with the position would lose its differences.
        with torch.autocast(q.device.type, enabled=False):
            y = _fused(q.float(), k, v, both.float(), scale=scale)
    if mask is not None and not (sees := mask.amax(-1, keepdim=True)).all():
        y = y.where(sees, v.mean(2, keepdim=True))
    return y.transpose(1, 2)


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool, segment_ids: Tensor | None
) -> Tensor:
    """Attend within documents."""
    mask = None
    if segment_ids is not None and (segment_ids != segment_ids[:, :1]).any():
        mask = segment_ids[:, None, :, None] == segment_ids[:, None, None]
    return dot_product_attention(q, k, v, mask=mask, scale=scale, is_causal=causal)


def extend_history(entries: Tensor, x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
    """Write the real tokens of x [B, T, G, dim] into a copy of entries [B, G, capacity, dim]."""
    rows, times = real.nonzero(as_tuple=True)
    entries = entries.to(_narrow(x), copy=True)
    entries[rows, :, positions[rows, times]] = x[rows, times].to(entries.dtype)
    return entries


def read_history(entries: Tensor, positions: Tensor, real: Tensor) -> Tensor:
    """Return the entries in float32, with zeros after each sequence's latest real token."""
    latest = positions.where(real, -1).amax(1, keepdim=True)
    is_written = torch.arange(entries.shape[2], device=entries.device) <= latest
    return entries.float().where(is_written[:, None, :, None], 0)


def attend_to_history(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """Attend from q [B, T, H, dim] to the entries up to each query's position."""
    length = int(positions.max()) + 1
    keys, values = keys[:, :, :length], values[:, :, :length]
    mask = torch.arange(length, device=q.device) <= positions[:, None, :, None]
    if q.shape[1] > 1:
        y = _fused(q.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True)
        return y.transpose(1, 2)
    # The heads that share a key pass for so many tokens, and then read it only once.
    grouped = q[:, 0].unflatten(1, (keys.shape[1], -1))
    y = _fused(grouped, keys, values, mask, scale=scale)
    return y.flatten(1, 2)[:, None]
