"""Conversations as a corpus: whole examples packed into sequences, with only the replies scored."""

import bisect
import copy
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from more_itertools import chunked

from kimijax.config.base import digest
from kimijax.config.vision import MERGE, PatchConfig
from kimijax.data.chat.examples import Examples, Segment
from kimijax.data.chat.format import Chat
from kimijax.data.config import DataConfig
from kimijax.data.corpus import Batch, Corpus, MediaBatch, data_order
from kimijax.data.splits.examples import NOTHING, Seen, split
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError
from kimijax.patches import Patches, Placed, pack
from kimijax.storage.integrity import checksum

logger = logging.getLogger(__name__)

Segments = list[Segment]
"""The examples that are packed into one sequence."""

_SHARDS = 48  # A mesh shards patches as it does tokens: by 2, 3, 4, 6, 8, 12 or 16.
_LONG_TAIL = 0.05  # To leave out a larger share of the examples would change what is taught.


class ChatCorpus(Corpus):
    """An example is never cut, so the few that are longer than a sequence are left out.

    If any has images, the batches are `MediaBatch`es. They need the tower of `with_vision`.
    """

    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, vision: PatchConfig | None = None
    ) -> None:
        super().__init__(tokenizer, parts=[])
        chat, self._config, self._vision = Chat(tokenizer), config, vision
        self._examples = [Examples(source, chat, vision) for source in config.sources]
        self._split(NOTHING)

    def _split(self, before: Seen) -> None:
        config = self._config
        splits, self.seen = split([each.keys for each in self._examples], config.held_out, before)
        pairs = list(zip(self._examples, splits, strict=True))
        self._training = [_Subset(each, own.training, held_out=False) for each, own in pairs]
        self._held_out = [_Subset(each, own.held_out, held_out=True) for each, own in pairs]
        sizes = [subset.tokens for subset in self._training]
        weights = [each.weight or 1.0 for each in config.sources] if config.is_weighted else sizes
        self._weights = [float(f"{weight / sum(weights):.9g}") for weight in weights]
        self.train_tokens = round(sum(sizes))
        self.held_out_tokens = round(sum(subset.tokens for subset in self._held_out))
        stored = [each.fingerprint for each in self._examples]
        contents = [stored, [checksum(each.to_bytes()) for each in splits]]
        self.fingerprint = digest([self.tokenizer.fingerprint, contents, self._weights])

    def with_vision(self, vision: PatchConfig | None, before: Seen = NOTHING) -> "ChatCorpus":
        """Return the corpus for a model with this vision tower, or none, after earlier stages."""
        self._check_tower(vision)
        has_images = any(each.has_images for each in self._examples)
        corpus = ChatCorpus(self._config, self.tokenizer, vision) if has_images else copy.copy(self)
        corpus._split(before)
        return corpus

    def epochs(self, tokens: int) -> float:
        """Count the passes over the most repeated source, as if sequences had no padding."""
        pairs = zip(self._weights, self._training, strict=True)
        return max(tokens * weight / subset.tokens for weight, subset in pairs)

    def eval_batches(self, *, batch_size: int, seq_len: int, max_tokens: int) -> Iterator[Batch]:
        chosen = [
            (subset, numbers)
            for subset, weight in zip(self._held_out, self._weights, strict=True)
            for numbers in subset.packed(seq_len, 0)[: max(int(weight * max_tokens / seq_len), 1)]
        ]
        batch = self._batcher(self._held_out, seq_len, seed=0)
        sequences = ([subset.examples[n] for n in numbers] for subset, numbers in chosen)
        for some in chunked(sequences, batch_size):
            yield batch(some + [unscored(some[0])] * (batch_size - len(some)))

    def check_length(self, seq_len: int) -> None:
        for subset in self._held_out:
            subset.packed(seq_len, 0)

    def check_training_length(self, seq_len: int) -> None:
        for subset in self._training:
            subset.fitting(seq_len)

    def reader(self, seed: int, seq_len: int) -> Callable[[Iterable[int]], Batch]:
        packed = [subset.packed(seq_len, seed) for subset in self._training]
        order = data_order(list(map(len, packed)), self._weights, str(seed))
        batch = self._batcher(self._training, seq_len, seed)

        def sequence(number: int) -> Segments:
            source, index = order[number]
            return [self._examples[source][n] for n in packed[source][index]]

        return lambda numbers: batch(list(map(sequence, numbers)))

    def _batcher(
        self, subsets: Sequence["_Subset"], seq_len: int, seed: int
    ) -> Callable[[Sequence[Segments]], Any]:
        """Give every sequence the patch capacity of the fullest, so that batches have one shape."""
        self._check_tower(vision := self._vision)
        if vision is None:
            return lambda some: batch_of(some, seq_len)
        needed = max(
            subset.examples.patches[numbers].sum()
            for subset in subsets
            for numbers in subset.packed(seq_len, seed)
        )
        step = math.gcd(seq_len, _SHARDS)
        sizes = (MERGE**2 * n for n in range(step, seq_len + 1, step) if seq_len % n == 0)
        capacity = next(size for size in sizes if size >= needed)
        return lambda some: MediaBatch(*batch_of(some, seq_len), patches_of(some, vision, capacity))

    def _check_tower(self, vision: PatchConfig | None) -> None:
        for name in (each.keys.name for each in self._examples if each.has_images and not vision):
            raise UserError(f"{name} has images, which need a vision tower. Set model.vision.")


class _Subset:
    """The training examples of one source, or its held-out examples."""

    def __init__(self, examples: Examples, conversations: np.ndarray, *, held_out: bool) -> None:
        self.examples, self._is_held_out = examples, held_out
        self._numbers = np.flatnonzero(conversations[examples.conversations])
        self._name = f"{'held-out' if held_out else 'training'} examples of {examples.keys.name}"
        self.tokens = float(examples.lengths[self._numbers].sum())
        self.packed = functools.lru_cache(2)(self._packed)

    def fitting(self, seq_len: int) -> Int[np.ndarray, " n"]:
        sizes = self.examples.lengths - 1  # The last token is only a target, and takes no place.
        found, total = self._numbers[sizes[self._numbers] <= seq_len], len(self._numbers)
        if len(found) < (1 if self._is_held_out else (1 - _LONG_TAIL) * total):
            raise UserError(
                f"Of the {total:,} {self._name}, {total - len(found):,} do not fit in {seq_len} "
                "tokens. Shorten or remove the long ones, or raise the length: the longest needs "
                f"train.seq_len={sizes.max()}."
            )
        return found

    def _packed(self, seq_len: int, seed: int) -> list[list[int]]:
        found, total = self.fitting(seq_len), len(self._numbers)
        if lost := total - len(found):
            logger.info("%d of the %d %s are too long, and are left out.", lost, total, self._name)
        order = np.random.default_rng(seed).permutation(found).tolist()
        return best_fit(self.examples.lengths - 1, order, seq_len)


def best_fit(sizes: Int[np.ndarray, " n"], order: Iterable[int], capacity: int) -> list[list[int]]:
    """Pack items into bins by best fit: each goes into the fullest bin that can take it."""
    bins: list[list[int]] = []
    spaces: list[int] = []  # The distinct amounts of space that bins have left, in order.
    having: dict[int, list[list[int]]] = {}
    for item in order:
        if (at := bisect.bisect_left(spaces, size := int(sizes[item]))) < len(spaces):
            space, chosen = spaces[at], having[spaces[at]].pop()
            if not having[space]:
                del spaces[at]
        else:
            space, chosen = capacity, []
            bins.append(chosen)
        chosen.append(item)
        if not having.setdefault(space - size, []):
            bisect.insort(spaces, space - size)
        having[space - size].append(chosen)
    return bins


def unscored(segments: Segments) -> Segments:
    return [segment._replace(scored=np.zeros_like(segment.scored)) for segment in segments]


def patches_of(sequences: Sequence[Segments], vision: PatchConfig, capacity: int) -> Patches:
    """Pack the images for `batch_of`. The repeats that pad its sequences get none."""

    def media(segments: Segments) -> list[Placed]:
        starts = itertools.accumulate((len(each.ids) - 1 for each in segments), initial=0)
        pairs = zip(starts, segments, strict=False)
        return [(start + place, item) for start, each in pairs for place, item in each.media]

    return pack(list(map(media, sequences)), vision, capacity)


def batch_of(sequences: Sequence[Segments], seq_len: int) -> Batch:
    """Pad each sequence with unscored repeats of itself. One pad token would swamp its experts."""
    tokens, targets, positions, weights = np.zeros((4, len(sequences), seq_len), np.int32)
    for index, segments in enumerate(sequences):
        tokens[index] = np.resize(np.concatenate([s.ids[:-1] for s in segments]), seq_len)
        targets[index] = np.resize(np.concatenate([s.ids[1:] for s in segments]), seq_len)
        places = np.concatenate([np.arange(len(s.ids) - 1) for s in segments])
        positions[index] = np.resize(places, seq_len)
        weights[index, : len(places)] = np.concatenate([s.scored[1:] for s in segments])
    segment_ids = np.cumsum(positions == 0, axis=1, dtype=np.int32)
    return Batch(tokens, targets, segment_ids, positions, weights.astype(np.float32))
