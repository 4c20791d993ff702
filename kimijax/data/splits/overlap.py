"""Finding exact copies of text in other text, by hashes of fixed blocks of bytes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt64
from xxhash import xxh3_64_intdigest as _whole_hash

BLOCK = 128
"""This many bytes are compared at once. A shared passage of twice as many is always found."""

Mask = Bool[np.ndarray, " bytes"]
Hashes = UInt64[np.ndarray, " blocks"]

_BETWEEN = b"\xff"  # in no UTF-8, so no match spans two documents
_MULTIPLIERS = np.random.RandomState(0).randint(0, 2**63, (2, BLOCK // 8), np.uint64) * 2 + 1
_BATCH_BLOCKS = 2**13
_BATCH_BYTES = 2**16


class BlockMatcher:
    """An index of every block of a few documents, against which any number of others are checked.

    A document that is shorter than a block matches only an identical document.
    """

    def __init__(self, documents: Sequence[str]) -> None:
        self._documents = [document.encode() for document in documents]
        self._short = {_whole_hash(each) for each in self._documents if len(each) < BLOCK}
        content = _joined(self._documents)
        # These take eight times the text, so they are never copied, and are made again if needed.
        self._known = _hashes(content + bytes(len(self._short)), stride=1)
        self._known[len(self._known) - len(self._short) :] = np.fromiter(self._short, np.uint64)
        self._known.sort()

    def found_in(self, others: Iterable[Hashes]) -> Mask:
        """Mark the indexed bytes that occur in other documents, given `hashes_of` those."""
        is_hit = np.zeros(len(self._known), bool)
        for hashes in others:
            slots, is_known = _look_up(np.sort(hashes), self._known)
            is_hit[slots[is_known]] = True
        hits = self._known[is_hit]
        short = self._short.intersection(hits.tolist() if self._short else ())
        covered = _covered(_joined(self._documents), hits)
        masks, start = [np.zeros(0, bool)], 0
        for document in self._documents:
            is_copy = len(document) < BLOCK and _whole_hash(document) in short
            masks.append(covered[start : start + len(document)] | is_copy)
            start += len(document) + len(_BETWEEN)
        return np.concatenate(masks)

    def within(self, text: str) -> Mask:
        """Mark the bytes of another document that occur in the indexed ones, with a margin."""
        if len(other := text.encode()) < BLOCK:
            return np.full(len(other), _whole_hash(other) in self._short)
        _, is_known = _look_up(_hashes(_blocks(other), stride=BLOCK), self._known)
        mask = np.repeat(is_known[:-1], BLOCK)
        mask = np.append(mask, np.zeros(len(other) - len(mask), bool))
        mask[-BLOCK:] |= is_known[-1]
        return with_margin(mask)


def hashes_of(documents: Iterable[str]) -> Hashes:
    """Return all that a `BlockMatcher` needs of some documents, in a sixteenth of their size."""
    contents = [document.encode() for document in documents]
    short = (_whole_hash(content) for content in contents if len(content) < BLOCK)
    blocks = _hashes(b"".join(map(_blocks, contents)), stride=BLOCK)
    return np.append(blocks, np.fromiter(short, np.uint64))


def spans_of(documents: Iterable[str]) -> list[slice]:
    """Return where each document lies in the concatenation of their bytes."""
    ends = itertools.accumulate((len(document.encode()) for document in documents), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def with_margin(mask: Mask) -> Mask:
    """Widen a mask, since a shared passage may reach almost a block past the matching blocks."""
    return _dilated(mask, before=BLOCK - 1, after=BLOCK - 1) if mask.any() else mask


def runs(mask: Mask) -> Iterator[slice]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return map(slice, edges[::2], edges[1::2])


def pieces(text: str, mask: Mask) -> list[str]:
    """Return the marked runs of a text, without any partial character at their ends."""
    if mask.all() or not mask.any():
        return [text] if mask.any() else []
    content = text.encode()
    return [piece for run in runs(mask) if (piece := content[run].decode(errors="ignore"))]


def _joined(documents: Sequence[bytes]) -> bytes:
    return _BETWEEN.join([*documents, _BETWEEN * BLOCK])


def _look_up(hashes: Hashes, known: Hashes) -> tuple[Int[np.ndarray, " blocks"], Mask]:
    slots = np.searchsorted(known, hashes) % len(known)
    return slots, known[slots] == hashes


def _covered(content: bytes, known: Hashes) -> Mask:
    """Mark the bytes that lie in a known block."""
    mask = np.zeros(len(content), bool)
    for start in range(0, len(content), _BATCH_BYTES) if len(known) else ():
        hashes = _hashes(content[start : start + _BATCH_BYTES + BLOCK - 1], stride=1)
        begins = np.append(_look_up(hashes, known)[1], np.zeros(BLOCK - 1, bool))
        own = mask[start : start + len(begins)]
        own |= _dilated(begins, before=0, after=BLOCK - 1)[: len(own)]
    return mask


def _dilated(mask: Mask, *, before: int, after: int) -> Mask:
    counts = np.cumsum(np.pad(mask, (after + 1, before)), dtype=np.int32)
    return counts[before + after + 1 :] > counts[: len(mask)]


def _blocks(document: bytes) -> bytes:
    """Return a document's consecutive blocks, and then the block that ends it."""
    whole = len(document) // BLOCK * BLOCK
    return document[:whole] + document[-BLOCK:] if whole else b""


def _hashes(content: bytes | bytearray, stride: int) -> Hashes:
    count = max((len(content) - BLOCK) // stride + 1, 0)
    words = np.ndarray((count, BLOCK // 8), "<u8", content, strides=(stride, 8))
    hashes = np.empty(count, np.uint64)
    for first in range(0, count, _BATCH_BLOCKS):
        mixed = words[first : first + _BATCH_BLOCKS] * _MULTIPLIERS[0]
        hashes[first : first + _BATCH_BLOCKS] = (mixed ^ mixed >> 32) @ _MULTIPLIERS[1]
    return hashes
