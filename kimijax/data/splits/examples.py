"""Which conversations, tasks and pictures are held out, over all the sources and stages of a run.

A mark is a number in [0, 1) that stands for a prompt or a picture. One of an item's marks, its
ticket, draws its side. The others keep it from training if it shares them with a held-out item.
"""

import base64
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from kimijax.errors import UserError

Marks = Float[np.ndarray, " marks"]
Mask = Bool[np.ndarray, " items"]

# A picture that comes with so many different others is a logo or a worked example, not a subject.
_COMMON_COUNT, _COMMON_SHARE = 8, 0.1


@dataclasses.dataclass(frozen=True)
class Lots:
    """Of one source. `owners` gives each mark's item, and `given` the data's own held-out side."""

    name: str
    tickets: Float[np.ndarray, " items"]
    marks: Marks
    owners: Int[np.ndarray, " marks"]
    given: Mask | None = None

    @classmethod
    def of(cls, name: str, items: Sequence[Sequence[float]]) -> Self:
        """From each item's marks, its ticket first."""
        owners = np.repeat(np.arange(len(items)), np.array([len(own) - 1 for own in items], int))
        marks = np.fromiter(itertools.chain.from_iterable(own[1:] for own in items), float)
        return cls(name, np.array([own[0] for own in items]), marks, owners)

    def marks_of(self, chosen: Mask) -> Marks:
        return np.append(self.tickets[chosen], self.marks[chosen[self.owners]])

    def having(self, marks: Marks) -> Mask:
        found = np.isin(self.tickets, marks)
        found[self.owners[np.isin(self.marks, marks)]] = True
        return found

    def unseen(self, trained: Marks) -> Mask:
        """The items that may be scored."""
        return ~self.having(trained) & (True if self.given is None else self.given)

    def without_common_marks(self) -> Self:
        pairs = np.unique(self.marks + 1j * self.tickets[self.owners])
        marks, counts = np.unique(pairs.real, return_counts=True)
        most = max(_COMMON_COUNT, _COMMON_SHARE * len(np.unique(self.tickets)))
        kept = ~np.isin(self.marks, marks[counts > most])
        return dataclasses.replace(self, marks=self.marks[kept], owners=self.owners[kept])


class Seen(NamedTuple):
    """The marks that have been trained on so far, and those that have been held out."""

    trained: Marks = np.zeros(0)
    held_out: Marks = np.zeros(0)

    def to_raw(self) -> dict[str, str]:
        sides = self._asdict().items()
        return {name: base64.b64encode(x.astype("<f8").data).decode() for name, x in sides}

    @classmethod
    def from_raw(cls, raw: Mapping[str, str]) -> Self:
        return cls(**{name: np.frombuffer(base64.b64decode(x), "<f8") for name, x in raw.items()})


NOTHING = Seen()


class Sides(NamedTuple):
    """An item that shares marks with both is on neither."""

    training: Mask
    held_out: Mask

    @property
    def codes(self) -> bytes:
        """For a fingerprint."""
        return np.packbits(self).tobytes()


def split(
    sources: Sequence[Lots], share: float, before: Seen = NOTHING
) -> tuple[list[Sides], Seen]:
    """The sides of one stage's sources, and all that has been seen after it."""
    sources = [source.without_common_marks() for source in sources]
    held = [held_out(source, share, before) for source in sources]
    barred = _joined(before.held_out, sources, held)
    training = [~source.having(barred) for source in sources]
    for source, side in zip(sources, training, strict=True):
        if not side.any():
            raise UserError(
                f"{source.name}: each of its prompts or pictures is held out, here or in another "
                "source or stage, so nothing is left to train on. Add more, or lower data.held_out."
            )
    trained = _joined(before.trained, sources, training)
    # What was kept from training for the sake of another item can be scored as well.
    held = [source.unseen(trained) for source in sources]
    return list(map(Sides, training, held)), Seen(trained, _joined(barred, sources, held))


def held_out(source: Lots, share: float, before: Seen = NOTHING) -> Mask:
    """Of those not trained on yet, the tickets under `share`: at least one, never the highest."""
    tickets = source.tickets
    if source.given is None and len(np.unique(tickets)) < 2:
        raise UserError(
            f"{source.name} needs two different prompts or pictures, so that one can be held out. "
            "Those that show the same images count as one, as do conversations that open alike: "
            'give the reply to a shared opening "weight": 0.'
        )
    if not (unseen := source.unseen(before.trained)).any():
        raise UserError(
            f"{source.name}: all that could be held out of it has been trained on before. "
            "Add prompts or pictures that are new, or raise data.held_out from the start."
        )
    if source.given is not None:
        return unseen
    is_drawn = (tickets < share) & (tickets < tickets.max())
    return unseen & (is_drawn | (tickets == tickets[unseen].min()))


def _joined(marks: Marks, sources: Sequence[Lots], chosen: Sequence[Mask]) -> Marks:
    return np.unique(np.concatenate([marks, *map(Lots.marks_of, sources, chosen)]))
