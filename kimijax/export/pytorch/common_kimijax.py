"""What the layers of modeling_kimijax.py share."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Context:
    """What a layer knows besides its input. Padding only ever follows a sequence's real tokens."""

    segment_ids: Tensor  # [B, T], from 1. In decoding it is 1, or 0 on padding.
    positions: Tensor  # [B, T], within the document
    tokens: Tensor | None  # [B, T]; None if the model was given embeddings
    is_packed: bool  # whether a sequence holds several documents
    capacity: int  # in decoding, how many tokens the caches have room for
    depth: int
    shared: dict[str, Any]  # what earlier layers left. A layer replaces it, and never edits it.

    @property
    def token_ids(self) -> Tensor:
        if self.tokens is None:
            raise ValueError("A layer of this model reads token ids. Pass input_ids.")
        return self.tokens


class Translated(nn.Module):
    """The base of the classes in layers_kimijax.py.

    Attributes:
        settings, norm_eps: those that the code was written for.
        initial: for a model without weights, the mean and the deviation of those that are special.
    """

    settings: ClassVar[dict[str, Any]]
    norm_eps: ClassVar[float]
    initial: ClassVar[dict[str, tuple[float, float]]] = {}

    def init_cache(self, batch: int, capacity: int, device: torch.device) -> Any:
        return None

    def decode(self, x: Tensor, context: Context, cache: Any) -> tuple[Tensor, Any]:
        """Continue each sequence's one document from its cache."""
        return self(x, context), cache


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def buffer(*shape: int) -> Tensor:
    return nn.Buffer(torch.empty(shape))


class Weight(nn.Module):
    """Holds a weight whose released name ends in `.weight`."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)


def matrix(layer: Any) -> Tensor:
    """Return a linear layer's [in, out] matrix, even if an adapter such as LoRA has wrapped it."""
    if type(layer) is nn.Linear:
        return layer.weight.T
    return layer(torch.eye(layer.in_features, device=layer.weight.device))


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return (F.rms_norm(x.float(), x.shape[-1:], eps=eps) * gain).to(x.dtype)


def l2_norm(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
