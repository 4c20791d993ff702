"""Breaks a multiplier down: by the changes that make up a recipe, and by rung."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from kimijax.fit.comparison.model import SharedFit
from kimijax.fit.comparison.verdict import Multiplier, RungMultiplier
from kimijax.fit.intervals import Interval

_MOST_RUNGS = 50
"""More sizes than this are no ladder, and are not shown one by one."""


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


def shares(fit: SharedFit, changes: Mapping[str, Collection[str]]) -> list[Share]:
    names = list(dict.fromkeys(name for held in changes.values() for name in held))
    everything = frozenset(names)
    weights = {
        frozenset(held): fit.shift_weights(arm)
        for arm, held in {fit.model.baseline: (), **changes}.items()
        if arm == fit.model.baseline or arm in fit.model.variants
    }

    def step(before: frozenset[str], after: frozenset[str]) -> np.ndarray | None:
        return weights[after] - weights[before] if {before, after} <= weights.keys() else None

    def multiplier(contrast: np.ndarray | None) -> Multiplier | None:
        return None if contrast is None else Multiplier.of(fit.combination(contrast))

    whole = step(frozenset(), everything)
    found = []
    for name in names:
        alone = step(frozenset(), frozenset([name]))
        last = step(everything - {name}, everything)
        measured = [contrast for contrast in (alone, last) if contrast is not None]
        share = None
        if measured and whole is not None:
            share = _ratio(fit, np.mean(measured, axis=0), whole)
        found.append(_share(name, multiplier(alone), multiplier(last), share))
    return found


def _ratio(fit: SharedFit, part: np.ndarray, whole: np.ndarray) -> Interval | None:
    total = fit.combination(whole)
    if Multiplier.of(total).classify() == "cannot tell":
        return None
    ratio = part @ fit.parameters / total.value
    return fit.mixed.estimate(ratio, (part - ratio * whole) / total.value).interval()


def _share(
    name: str, alone: Multiplier | None, last: Multiplier | None, share: Interval | None
) -> Share:
    clauses = []
    if alone:
        clauses.append(f"{alone} alone")
    if last:
        clauses.append(f"{last} on top of the others")
    if share:
        clauses.append(f"{share.value:.0%} of the whole (95%: {share.low:.0%} to {share.high:.0%})")
    text = "; ".join(clauses) or "no pair of arms differs in this change alone"
    return Share(name, alone, last, share, f"{name}: {text}.")


def by_rung(fit: SharedFit, arm: str) -> list[RungMultiplier]:
    sizes = fit.by_size[arm]
    if len(sizes) > _MOST_RUNGS:
        return []
    rungs = []
    for size, estimate in fit.log_multipliers_by_size(arm).items():
        name = fit.rows[sizes[size][0]].rung
        flops = math.exp(fit.compute[sizes[size]].mean() + fit.model.centre)
        rungs.append(RungMultiplier(**asdict(Multiplier.of(estimate)), rung=name, flops=flops))
    return rungs
