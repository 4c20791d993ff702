"""What the layers of modeling_kimijax.py share."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)  # compressed-tensors would turn a named tuple into a plain one
class Context:
    positions: Tensor  # [B, T]; 0 begins a document
    is_real: Tensor  # [B, T]; false on padding
    mask: Tensor | None  # [B, 1, T, keys]; None if plainly causal


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.eps).to(x.dtype)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape [B, T, H * dim] to [B, H, T, dim]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)
