"""Decontamination: keeping a mixture's held-out text apart from all that it trains on."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kimijax.data.cache import cached
from kimijax.data.splits.index import index_of
from kimijax.data.splits.overlap import BLOCK, BlockMatcher, pieces, spans_of, with_margin
from kimijax.data.splits.texts import VERSION, AlsoHeldOut, DerivedText, Text
from kimijax.errors import UserError, warn_once

# With less of its held-out text unseen than this, a text has copies of all of it, not boilerplate.
_LEAST_UNSEEN = 1 / 8
# A text that loses more than this to the removal of those copies consists of them.
_MOST_REMOVED = 1 / 2


class TrainedEarlierError(UserError):
    """An earlier stage trains on all that a stage holds out, so nothing is left to score."""


@dataclasses.dataclass(frozen=True)
class Decontaminated(DerivedText):
    """The held-out documents of a text, less the passages that any text of a mixture trains on."""

    mixture: tuple[Text, ...]

    @property
    def key(self) -> object:
        return [VERSION, self.text.key, sorted(repr(other.key) for other in self.mixture)]

    @property
    def share(self) -> float:
        """The share of the held-out characters that is left."""
        return float((self._folder / "share.txt").read_text())

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        return ((text, True) for text in json.loads((self._folder / "texts.json").read_text()))

    @functools.cached_property
    def _folder(self) -> Path:
        return cached("unseen", self.key, self._search)

    def _search(self, folder: Path) -> None:
        documents, indexes = index_of(self.text).held_out(), map(index_of, self.mixture)
        hashes = (batch for index in indexes for batch in index.hashes(held_out=False))
        trained, kept = BlockMatcher(documents).found_in(hashes), []
        for document, span in zip(documents, spans_of(documents), strict=True):
            rest = pieces(document, ~with_margin(trained[span]))
            kept += [piece for piece in rest if piece == document or len(piece) > BLOCK]
        (folder / "texts.json").write_text(json.dumps(kept))
        size = sum(map(len, documents))
        (folder / "share.txt").write_text(repr(sum(map(len, kept)) / size if size else 0.0))


def scored_texts(mixture: Sequence[Text], earlier: Sequence[Text] = ()) -> dict[Text, Text]:
    """Return what to score of each text. It may be nothing, if another text has something."""
    scored = {text: Decontaminated(text, tuple(mixture)) for text in mixture}
    if not any(each.share for each in scored.values()):
        warn_once(
            f"warning: {mixture[0].name} only repeats itself, so no text can be kept from "
            "training, and the held-out loss measures recall. Give text that varies."
        )
        return {text: Decontaminated(text, ()) for text in mixture}
    scored = {text: Decontaminated(text, (*mixture, *earlier)) for text in mixture}
    if not any(each.share for each in scored.values()):
        raise TrainedEarlierError(
            f"An earlier stage trains on all that {mixture[0].name} holds out. "
            "Give this stage some text of its own."
        )
    for text in (text for text, each in scored.items() if not each.share):
        warn_once(f"{text.name} is left out of evaluation: the run trains on all of its text.")
    return dict(scored)


def without_copies(texts: Mapping[Text, float], fixed: Sequence[Text]) -> dict[Text, float]:
    """Where a text would be left with too little to score, hold out its copies as well.

    The `fixed` texts of the mixture are already tokenized, and keep their training split.
    """
    mixture = list(texts)
    for text in [*texts, *fixed]:
        if Decontaminated(text, (*mixture, *fixed)).share >= _LEAST_UNSEEN:
            continue
        passages = tuple(index_of(text).held_out())
        for place, other in enumerate(mixture):
            if Decontaminated(text, (other,)).share < 1:
                changed = AlsoHeldOut(other, passages)
                if index_of(changed).sizes[0] > (1 - _MOST_REMOVED) * index_of(other).sizes[0]:
                    mixture[place] = changed
    return dict(zip(mixture, texts.values(), strict=True))
