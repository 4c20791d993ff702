"""What the layers of modeling_kimijax.py share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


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

    def to(self, device: torch.device) -> "Context":
        """Return a copy for one layer. accelerate's hooks do not look inside a dataclass."""
        return Context(**tree_map_only(Tensor, lambda x: x.to(device), dict(vars(self))))


class Translated(nn.Module):
    """The base of the classes in layers_kimijax.py.

    Attributes:
        settings, norm_eps: those that the code was written for.
        initial: for a model without weights, the mean and the deviation of those that are special.
    """

    settings: ClassVar[dict[str, Any]]
    norm_eps: ClassVar[float]
    initial: ClassVar[dict[str, tuple[float, float]]] = {}

    def __init_subclass__(cls) -> None:
        """Let a call go `through` another method, so that hooks see decoding and offload it."""
        whole = cls.forward

        def forward(self: Translated, *inputs: Any, through: Callable | None = None) -> Any:
            return through(*inputs) if through else whole(self, *inputs)

        cls.forward = forward

    def init_cache(self, batch: int, capacity: int, device: torch.device) -> Any:
        return None

    def decode(self, x: Tensor, context: Context, cache: Any) -> tuple[Tensor, Any]:
        """Continue each sequence's one document from its cache."""
        return type(self).forward(self, x, context), cache


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class NarrowLinear(nn.Linear):
    """A linear layer that takes any dtype, and returns that of its weight or of autocast."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class Linear(NarrowLinear):
    """A plugin's linear layer returns float32, since a trace does not show where that is needed."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).float()


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def buffer(*shape: int) -> Tensor:
    return nn.Buffer(torch.empty(shape))


class Weight(nn.Module):
    """Holds a weight whose released name ends in `.weight`."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)

    def forward(self) -> Tensor:
        return self.weight


def matrix(layer: Any) -> Tensor:
    """Return a linear layer's [in, out] matrix, even if it is offloaded, or wrapped as by LoRA."""
    weight = layer.weight
    if type(layer) in (nn.Linear, NarrowLinear, Linear) and not weight.is_meta:
        return weight.T
    dtype = weight.dtype if weight.is_floating_point() else torch.float32
    return layer(
        torch.eye(layer.in_features, dtype=dtype, device="cpu" if weight.is_meta else weight.device)
    )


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
