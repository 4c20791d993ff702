"""The built-in residual connections, for modeling_kimijax.py."""

from typing import Any

import torch
from torch import Tensor, nn

from .common_kimijax import Context, RMSNorm, linear, matrix


class Sources:
    """The carry is a list of sources [B, T, D].

    With plain residuals it holds one running sum. With Attention Residuals (arXiv 2603.15031) it
    holds the embedding, and then each block's sum.
    """

    def __init__(self, block_size: int | None, readers: list[tuple[Any, Any]]) -> None:
        self.block_size, self.readers = block_size, readers

    def start(self, x: Tensor, context: Context) -> list[Tensor]:
        return [x]

    def read(self, carry: list[Tensor], index: int, context: Context) -> Tensor:
        if not self.block_size:
            return carry[0]
        sources, (query, key_norm) = torch.stack(carry), self.readers[index]
        logits = (key_norm(sources) * matrix(query).T).sum(-1, keepdim=True)
        return (logits.softmax(0) * sources).sum(0)

    def write(self, carry: list[Tensor], y: Tensor, index: int, context: Context) -> list[Tensor]:
        if self.block_size and index % self.block_size == 0:
            return [*carry, y]
        return [*carry[:-1], carry[-1] + y]


def mixing_weights(config: Any) -> tuple[nn.Linear | None, RMSNorm | None]:
    """Return the query and the key norm with which one sublayer reads Attention Residuals."""
    if not config.attn_res_sublayers:
        return None, None
    return linear(config.hidden_size, 1), RMSNorm(config.hidden_size, config.rms_norm_eps)
