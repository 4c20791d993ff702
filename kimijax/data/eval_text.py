"""The text of an evaluation set: a decontaminated sample that is the same for any tokenizer."""

import collections
import functools
import logging
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from kimijax.data.cache import cached_json
from kimijax.data.chat.conversations import ChatText, MessageText, chat_overlap
from kimijax.data.config import TextConfig, TextSetConfig
from kimijax.data.shards import prepared_folder
from kimijax.data.sources.files import name_of
from kimijax.data.sources.readers import cut
from kimijax.data.splits.index import SAMPLE_PASSAGE, SAMPLE_SIZE, Overlap, held_out_sample, overlap
from kimijax.data.splits.mixture import Group, groups_of, texts_in
from kimijax.data.splits.overlap import BLOCK, Mask, pieces, runs, spans_of, with_margin
from kimijax.data.splits.texts import VERSION, SplitText, Text
from kimijax.errors import UserError, warn_once

logger = logging.getLogger(__name__)

_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples spread evenly, however many are taken.
_FEWEST_PASSAGES = 16
_SHORTEST_PASSAGE = 256
_LONGEST_BOILERPLATE = 2048


def eval_text(config: TextSetConfig, trained_on: Sequence[TextConfig], max_bytes: int) -> list[str]:
    """Return a set's documents for a run. `max_bytes` applies unless the set has its own."""
    others = [*config.unseen_by, *trained_on] if config.decontaminate else []
    candidates = Candidates(config, others, config.max_bytes or max_bytes)

    def choose() -> tuple[list[str], float]:
        logger.info("Choosing the text to score from %s", candidates.name)
        return candidates.sample(), candidates.trained_share

    documents, trained_share = cached_json("eval-sets", [VERSION, candidates.key], choose)
    if not documents:
        raise UserError(
            f"all the text of {candidates.name} is in the training data, so none can be scored. "
            "Give other text, or take it out of data.sources."
        )
    if trained_share and config.sources:
        share = f"{trained_share:.1%} of {candidates.name}"
        warn_once(f"warning: {share} is trained on, and only the rest is scored.")
    return documents


class Passage(NamedTuple):
    """A passage's `weight` is the sampling weight of each of its bytes."""

    text: str
    weight: float


class Candidates:
    """The documents that a set is drawn from, and where else they occur. They are read lazily."""

    def __init__(self, config: TextSetConfig, others: Sequence[TextConfig], max_bytes: int) -> None:
        self.max_bytes, self.config, self._is_chat = max_bytes, config, config.format == "chat"
        self._groups = functools.cache(self._open)
        self._overlap = functools.cache(self._find)
        self._mixtures = [*map(self._groups, config.held_out_of)] or [_whole(config)]
        self._avoided = self._texts([*config.held_out_of, *others])
        self.name = name_of(config.sources or config.held_out_of[0].sources)

    @property
    def key(self) -> object:
        mixtures = [
            [(weight, [(text.key, w) for text, w in texts.items()]) for weight, texts in groups]
            for groups in self._mixtures
        ]
        return [mixtures, sorted(repr(text.key) for text in self._avoided), self.max_bytes]

    def sample(self) -> list[str]:
        """Return whole documents if they all fit, and otherwise passages from all over them."""
        if not (passages := self._passages()):
            return []
        fits = _size(passages) <= self.max_bytes and len({p.weight for p in passages}) == 1
        if not (fits or self._is_chat):
            limit = max(self.max_bytes // _FEWEST_PASSAGES, _SHORTEST_PASSAGE)
            passages = [Passage(piece, w) for text, w in passages for piece in cut([text], limit)]
        return _drawn(passages, self.max_bytes)

    def size(self, unseen_by: Sequence[TextConfig] | None = None) -> int:
        """Count the bytes to draw from, or those that only these mixtures would leave unseen."""
        return _size(self._passages(unseen_by))

    def _passages(self, unseen_by: Sequence[TextConfig] | None = None) -> list[Passage]:
        """Return the text that the mixtures share and that none trains on, with its weights."""
        texts = self._avoided if unseen_by is None else self._texts(unseen_by)
        unseen = ~self._seen(texts)
        whole, left = self._count(unseen) == self._sizes, self._count(unseen) * self._weights
        passages = []
        for index in np.flatnonzero(left):
            document, weight = self._documents[index][0], self._weights[index]
            kept = [document] if whole[index] else pieces(document, unseen[self._spans[index]])
            passages += [
                Passage(text, weight) for text in kept if whole[index] or len(text) > BLOCK
            ]
        return passages

    @property
    def trained_share(self) -> float:
        return float(self._seen(self._avoided).sum() / max(self._sizes.sum(), 1))

    def _open(self, config: TextConfig) -> list[Group]:
        if config.format == "text":
            return [] if self._is_chat else groups_of(config)
        kind = ChatText if self._is_chat else MessageText
        return [
            ((s.weight or 1.0) if config.is_weighted else None, {kind(s, config.held_out): 1.0})
            for s in config.sources
        ]

    def _texts(self, configs: Sequence[TextConfig]) -> list[Text]:
        return texts_in([group for config in configs for group in self._groups(config)])

    @functools.cached_property
    def _documents(self) -> list[tuple[str, Text]]:
        """The first mixture's held-out documents, each with the first text that has it."""
        size = max(SAMPLE_SIZE, 2 * self.max_bytes)
        passage = sys.maxsize if self._is_chat else max(SAMPLE_PASSAGE, self.max_bytes)
        found: list[tuple[str, Text]] = []
        for text in texts_in(self._mixtures[0]):
            earlier = {document for document, _ in found}
            sample = held_out_sample(text, size, passage)
            found += [(document, text) for document in sample if document not in earlier]
        return found

    def _find(self, text: Text) -> Overlap:
        documents = [document for document, _ in self._documents]
        return (chat_overlap if self._is_chat else overlap)(documents, text)

    @functools.cached_property
    def _spans(self) -> list[slice]:
        return spans_of(document for document, _ in self._documents)

    @functools.cached_property
    def _sizes(self) -> Int[np.ndarray, " n"]:
        return np.array([span.stop - span.start for span in self._spans], int)

    def _count(self, mask: Mask) -> Int[np.ndarray, " n"]:
        """Count the marked bytes of each document."""
        return np.add.reduceat(mask, np.cumsum(self._sizes) - self._sizes, dtype=int)

    def _seen(self, texts: Sequence[Text]) -> Mask:
        """Mark the bytes of the documents that these texts keep from being scored."""
        seen, is_held_out = np.zeros(self._sizes.sum(), bool), bool(self.config.held_out_of)
        for text in texts:
            seen |= self._overlap(text).trained
        for index in np.flatnonzero(self._count(seen) % self._sizes):
            trained = seen[span := self._spans[index]]
            seen[span] = with_margin(trained if is_held_out else _copied(trained))
        # Beside a held-out stretch lies training text, of which a little would not be found.
        for held_out in (self._overlap(text).held_out for text in texts if is_held_out):
            seen |= ~held_out & (self._count(held_out & ~seen) > 0).repeat(self._sizes)
        return seen

    @functools.cached_property
    def _weights(self) -> list[float]:
        sampled: collections.Counter[Text] = collections.Counter()
        for document, text in self._documents:
            sampled[text] += len(document)
        represented = {text: self._overlap(text).size / size for text, size in sampled.items()}
        fresh = ~self._seen(self._texts(self.config.held_out_of[:1]))
        shares = np.min([self._shares(groups, fresh) for groups in self._mixtures], axis=0)
        weights = shares * [represented[text] for _, text in self._documents]
        return [float(f"{weight:.6g}") for weight in weights]

    def _shares(self, groups: Sequence[Group], fresh: Mask) -> Float[np.ndarray, " n"]:
        """Return the share of a mixture that one character of each document has."""
        shares, total = np.zeros(len(self._documents)), 0.0
        for weight, texts in groups:
            overlaps = {text: self._overlap(text) for text in texts}
            total += (share := weight or sum(found.size for found in overlaps.values()))
            for text, (trained, held_out, size) in overlaps.items():
                has = 2 * self._count((trained | held_out) & fresh) > self._count(fresh)
                shares += has * share * texts[text] / sum(texts.values()) / max(size, 1)
        return shares / (total or 1)


def _size(passages: Sequence[Passage]) -> int:
    return sum(len(passage.text.encode()) for passage in passages)


def _copied(trained: Mask) -> Mask:
    """Unmark boilerplate, whose removal would make a set depend on the training data."""
    if 2 * trained.sum() > len(trained):
        return trained
    copied = np.zeros_like(trained)
    for run in runs(trained):
        copied[run] = run.stop - run.start > _LONGEST_BOILERPLATE
    return copied


def _drawn(passages: Sequence[Passage], max_bytes: int) -> list[str]:
    """Sample passages by weight, until there are enough or most of the weight has run out."""
    strata = collections.defaultdict(list)
    for index, (text, weight) in enumerate(passages):
        strata[weight].append((index * _GOLDEN_RATIO % 1, text))
    turns: list[tuple[float, int, str]] = []
    masses = {}
    for weight, members in strata.items():
        texts = [text for _, text in sorted(members)]
        sizes = np.array([len(text.encode()) for text in texts])
        masses[weight] = weight * sizes.sum()
        turns += zip((np.cumsum(sizes) - sizes / 2) / masses[weight], sizes, texts, strict=True)
    heaviest = sorted(masses, reverse=True)
    reached = np.cumsum([masses[weight] for weight in heaviest])
    median = heaviest[np.searchsorted(reached, reached[-1] / 2)]
    drawn: list[str] = []
    for turn, size, text in sorted(turns):
        if drawn and (turn * median > 1 or size > max_bytes):
            break
        drawn.append(text)
        max_bytes -= size
    return drawn


def _whole(config: TextSetConfig) -> list[Group]:
    """Return a set's own sources as a mixture that holds out everything."""
    for source in filter(prepared_folder, config.sources):
        raise UserError(f"{source.path} holds prepared shards. Give the text itself.")
    sources = tuple(dict.fromkeys(config.sources))
    weights = [source.weight or 1.0 for source in sources]
    is_weighted = any(source.weight for source in sources)
    if config.format == "text" and not is_weighted:
        return [(None, {SplitText(sources, 1): 1.0})]
    texts = [ChatText(s, None) if config.format == "chat" else SplitText((s,), 1) for s in sources]
    return [(w if is_weighted else None, {t: 1.0}) for w, t in zip(weights, texts, strict=True)]
