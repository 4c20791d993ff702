"""Which conversations, tasks and images are held out, over all the sources and stages of a run.

A split key is the hash of a prompt or an image, as a number in [0, 1). An item's primary key draws
its split. Its secondary keys keep it from training if it shares one with a held-out item.
"""

import base64
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from kimijax.errors import UserError

Keys = Float[np.ndarray, " keys"]
Mask = Bool[np.ndarray, " items"]

# An image that comes with so many different others is a logo or a worked example, not a subject.
_COMMON_COUNT, _COMMON_SHARE = 8, 0.1


@dataclasses.dataclass(frozen=True)
class SplitKeys:
    """The split keys of one source's items.

    `owners` has the item of each secondary key, and `given` any held-out split of the data's own.
    """

    name: str
    primary: Float[np.ndarray, " items"]
    secondary: Keys
    owners: Int[np.ndarray, " keys"]
    given: Mask | None = None

    @classmethod
    def of(cls, name: str, items: Sequence[Sequence[float]]) -> Self:
        """Build them from each item's keys, of which the first is its primary key."""
        owners = np.repeat(np.arange(len(items)), np.array([len(own) - 1 for own in items], int))
        secondary = np.fromiter(itertools.chain.from_iterable(own[1:] for own in items), float)
        return cls(name, np.array([own[0] for own in items]), secondary, owners)

    def keys_of(self, chosen: Mask) -> Keys:
        return np.append(self.primary[chosen], self.secondary[chosen[self.owners]])

    def having(self, keys: Keys) -> Mask:
        found = np.isin(self.primary, keys)
        found[self.owners[np.isin(self.secondary, keys)]] = True
        return found

    def unseen(self, trained: Keys) -> Mask:
        """Mark the items that may be scored, given the keys that are trained on."""
        return ~self.having(trained) & (True if self.given is None else self.given)

    def without_common_keys(self) -> Self:
        pairs = np.unique(self.secondary + 1j * self.primary[self.owners])
        keys, counts = np.unique(pairs.real, return_counts=True)
        most = max(_COMMON_COUNT, _COMMON_SHARE * len(np.unique(self.primary)))
        kept = ~np.isin(self.secondary, keys[counts > most])
        return dataclasses.replace(self, secondary=self.secondary[kept], owners=self.owners[kept])


class Seen(NamedTuple):
    """The keys that have been trained on so far, and those that have been held out."""

    trained: Keys = np.zeros(0)
    held_out: Keys = np.zeros(0)

    def to_raw(self) -> dict[str, str]:
        splits = self._asdict().items()
        return {name: base64.b64encode(x.astype("<f8").data).decode() for name, x in splits}

    @classmethod
    def from_raw(cls, raw: Mapping[str, str]) -> Self:
        return cls(**{name: np.frombuffer(base64.b64decode(x), "<f8") for name, x in raw.items()})


NOTHING = Seen()


class Split(NamedTuple):
    """The split of one source. An item that shares keys with both parts is in neither."""

    training: Mask
    held_out: Mask

    def to_bytes(self) -> bytes:
        return np.packbits(self).tobytes()


def split(
    sources: Sequence[SplitKeys], share: float, before: Seen = NOTHING
) -> tuple[list[Split], Seen]:
    """Split one stage's sources, and return all that has been seen after that stage as well."""
    sources = [source.without_common_keys() for source in sources]
    held = [held_out(source, share, before) for source in sources]
    barred = _joined(before.held_out, sources, held)
    training = [~source.having(barred) for source in sources]
    for source, items in zip(sources, training, strict=True):
        if not items.any():
            raise UserError(
                f"{source.name}: each of its prompts or pictures is held out, here or in another "
                "source or stage, so nothing is left to train on. Add more, or lower data.held_out."
            )
    trained = _joined(before.trained, sources, training)
    # What was kept from training for the sake of another item can be scored as well.
    held = [source.unseen(trained) for source in sources]
    return list(map(Split, training, held)), Seen(trained, _joined(barred, sources, held))


def held_out(source: SplitKeys, share: float, before: Seen = NOTHING) -> Mask:
    """Mark the unseen items whose primary key is below `share`: at least one, and never all."""
    keys = source.primary
    if source.given is None and len(np.unique(keys)) < 2:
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
    is_drawn = (keys < share) & (keys < keys.max())
    return unseen & (is_drawn | (keys == keys[unseen].min()))


def _joined(keys: Keys, sources: Sequence[SplitKeys], chosen: Sequence[Mask]) -> Keys:
    return np.unique(np.concatenate([keys, *map(SplitKeys.keys_of, sources, chosen)]))
