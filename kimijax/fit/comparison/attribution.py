"""Attributes the multiplier of a recipe to each of its changes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from kimijax.fit.comparison.model import SharedFit
from kimijax.fit.comparison.verdict import Multiplier
from kimijax.fit.intervals import Interval


@dataclass(frozen=True)
class Share:
    """One change's multiplier when added to the baseline (`alone`) and to the others (`last`).

    `share` is the mean of their logs over the log multiplier of the whole recipe. It is None unless
    that multiplier is resolved. Shares need not sum to 1 when changes interact.
    """

    change: str
    alone: Multiplier | None
    last: Multiplier | None
    share: Interval | None
    sentence: str


def shares(fit: SharedFit, baseline: str, changes: Mapping[str, Collection[str]]) -> list[Share]:
    names = list(dict.fromkeys(name for held in changes.values() for name in held))
    everything = frozenset(names)
    weights = {
        frozenset(held): fit.shift_weights(arm)
        for arm, held in {baseline: (), **changes}.items()
        if arm == baseline or arm in fit.model.variants
    }

    def step(before: frozenset[str], after: frozenset[str]) -> np.ndarray | None:
        return weights[after] - weights[before] if {before, after} <= weights.keys() else None

    def multiplier(contrast: np.ndarray | None) -> Multiplier | None:
        return None if contrast is None else Multiplier.of(fit.combination(contrast).factor())

    whole = step(frozenset(), everything)
    found = []
    for name in names:
        alone = step(frozenset(), frozenset([name]))
        last = step(everything - {name}, everything)
        measured = [contrast for contrast in (alone, last) if contrast is not None]
        share = None
        if measured and whole is not None:
            share = _ratio(fit, np.mean(measured, axis=0), whole)
        sentence = _sentence(name, multiplier(alone), multiplier(last), share)
        found.append(Share(name, multiplier(alone), multiplier(last), share, sentence))
    return found


def _ratio(fit: SharedFit, part: np.ndarray, whole: np.ndarray) -> Interval | None:
    total = fit.combination(whole)
    if Multiplier.of(total.factor()).classify() == "cannot tell":
        return None
    ratio = part @ fit.parameters / total.value
    return fit.mixed.estimate(ratio, (part - ratio * whole) / total.value).interval()


def _sentence(
    name: str, alone: Multiplier | None, last: Multiplier | None, share: Interval | None
) -> str:
    clauses = []
    if alone:
        clauses.append(f"{alone} alone")
    if last:
        clauses.append(f"{last} on top of the others")
    if share:
        clauses.append(f"{share.value:.0%} of the whole (95%: {share.low:.0%} to {share.high:.0%})")
    return f"{name}: {'; '.join(clauses) or 'no pair of arms differs in this change alone'}."
