"""A batch as transformers passes it, and what the model keeps between calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from .common_kimijax import Context, Translated

_GROWTH = 64  # tokens at a time


class Inputs(NamedTuple):
    embeddings: Tensor  # [B, T, D]
    tokens: Tensor  # [B, T]; -1 where only embeddings were given
    is_real: Tensor  # [B, T]; false on padding
    begins: Tensor  # [B, T]; true where the positions restart

    @classmethod
    def of(
        cls, x: Tensor, ids: Tensor | None, past: int, mask: Tensor | None, positions: Tensor | None
    ) -> "Inputs":
        batch, time = x.shape[:2]
        if mask is None:
            mask = x.new_ones(batch, past + time)
        if not isinstance(mask, Tensor) or mask.shape != (batch, past + time):
            raise ValueError("attention_mask must be [batch, cached + new tokens].")
        is_real = mask[:, past:].bool()
        begins = torch.zeros_like(is_real)
        if positions is not None:
            begins = is_real & (positions == 0)
            if ((positions.diff() != 1) & is_real[:, :-1] & (is_real & ~begins)[:, 1:]).any():
                raise ValueError("position_ids must count up by one, or restart at 0.")
        tokens = x.new_full((batch, time), -1, dtype=torch.long) if ids is None else ids.long()
        return cls(x, tokens, is_real, begins)

    @property
    def is_packed(self) -> bool:
        return bool((self.begins & (self.is_real.cumsum(1) > 1)).any())

    def arranged(
        self, multiple: int, start: int | None = None, stop: int | None = None
    ) -> tuple[Tensor, Context, Callable[[Tensor], Tensor]]:
        """Return the layers' input and context, and a function that puts results back in order.

        Layers take real tokens first, and then padding up to a `multiple`. From a `start`, they
        decode: they continue what came before it.
        """
        x, tokens, is_real, begins = (each[:, start:stop] for each in self)
        count, time = is_real.sum(1, keepdim=True), x.shape[1]
        index = torch.arange(time + -time % multiple, device=x.device)
        rows, places = torch.arange(len(x), device=x.device)[:, None], None
        if len(index) > time or not is_real.all():
            order = F.pad((~is_real).argsort(dim=1, stable=True), (0, len(index) - time))
            order = order.where(index < count, order[:, :1])  # Padding repeats the first token.
            x, tokens, begins = (each[rows, order] for each in (x, tokens, begins))
            places = (is_real.cumsum(1) - 1).clamp(min=0)
        if start is None:
            begins = (begins & (index < count)) | (index == 0)
            segment_ids, positions = begins.cumsum(1), index - (index * begins).cummax(1).values
        else:
            segment_ids = index < count
            positions = self.is_real[:, :start].sum(1, keepdim=True) + index
        ids = None if (tokens < 0).any() else tokens.int()
        capacity = -(-((start or 0) + len(index)) // _GROWTH) * _GROWTH
        is_packed = start is None and self.is_packed
        context = Context(segment_ids.int(), positions.int(), ids, is_packed, capacity, 0, {})
        return x, context, lambda y: y if places is None else y.to(rows.device)[rows, places]


class States:
    """Each layer's own cache, and its capacity. Caches are replaced, and never edited.

    This is no dict, since accelerate's hooks would hand a layer a copy of one.
    """

    def __init__(self, caches: dict[str, tuple[int, Any]]) -> None:
        self.caches = dict(caches)

    def decode(self, name: str, layer: Translated, x: Tensor, context: Context) -> Tensor:
        capacity, cache = self.caches.get(name, (0, None))
        if capacity != context.capacity:
            empty = layer.init_cache(len(x), context.capacity, x.device)
            cache = tree_map(_refilled, empty, cache) if capacity else empty
        y, cache = layer.decode(x, context, cache)
        self.caches[name] = context.capacity, cache
        return y

    def of_rows(self, rows: Tensor) -> "States":
        return States(tree_map_only(Tensor, lambda x: x[rows.to(x.device)], self.caches))


def _refilled(empty: Tensor | None, old: Any) -> Any:
    if empty is None or empty.shape == old.shape:
        return old
    common = tuple(map(slice, map(min, empty.shape, old.shape)))
    resized = empty.to(old.dtype, copy=True)
    resized[common] = old[common]
    return resized


class Memory(DynamicLayer):
    """The one layer of transformers' cache. It holds all inputs so far, and snapshots of `States`.

    A recurrent state cannot be rewound. When tokens are taken back, as in speculative decoding,
    the model goes on from an earlier snapshot.
    """

    def __init__(self) -> None:
        super().__init__()
        self.snapshots: dict[int, States] = {}  # by the number of tokens that each has seen

    @classmethod
    def of(cls, cache: Cache) -> "Memory":
        if not cache.layers or not isinstance(cache.layers[0], cls):
            if cache.is_compileable or cache.offloading or cache.get_seq_length():
                raise ValueError("This model needs the default cache, and fills it by itself.")
            cache.layers = [cls()]
        memory: Any = cache.layers[0]
        return memory

    def add(self, new: Inputs) -> Inputs:
        """Return all inputs so far."""
        flags = torch.stack([each.long() for each in new[1:]], -1)
        if not self.is_initialized:
            self.lazy_initialization(new.embeddings[:, None], flags[:, None])
            self.values = flags.new_empty(0)
        x, flags = (each[:, 0] for each in self.update(new.embeddings[:, None], flags[:, None]))
        return Inputs(x, flags[..., 0], flags[..., 1].bool(), flags[..., 2].bool())

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self.snapshots = {n: s for n, s in self.snapshots.items() if n <= self.get_seq_length()}

    def reset(self) -> None:
        super().reset()
        self.snapshots = {}

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.keys is not None:
            super().batch_select_indices(indices.to(self.keys.device))
        self.snapshots = {seen: states.of_rows(indices) for seen, states in self.snapshots.items()}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.keys is not None:
            self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))
