"""Samples from all over a stream of text, in bounded memory and the same every time."""

import heapq
from collections.abc import Iterable

from kimijax.data.sources.documents import lottery
from kimijax.data.sources.readers import cut


def sample_passages(documents: Iterable[str], characters: int, limit: int) -> list[str]:
    """Shuffled passages of at most `limit` characters each."""
    passages = (passage for document in documents for passage in cut([document], limit))
    return [passage for _, _, passage in sorted(_reservoir(passages, characters))]


def sample_in_order(documents: Iterable[str], characters: int) -> list[str]:
    """Whole documents, in their own order."""
    return [text for _, _, text in sorted(_reservoir(documents, characters), key=lambda k: k[1])]


def _reservoir(texts: Iterable[str], characters: int) -> list[tuple[float, int, str]]:
    kept: list[tuple[float, int, str]] = []
    size = 0
    for number, text in enumerate(texts):
        heapq.heappush(kept, (lottery(str(number)), number, text))
        size += len(text)
        while size > characters and len(kept) > 1:
            size -= len(heapq.heappop(kept)[2])
    return kept
