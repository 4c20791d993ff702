"""The results that a fit takes as input, and the screening of those that it cannot use."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kimijax.errors import UserError

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

SAME_COMPUTE = 0.02
"""Log FLOPs closer than this count as equal."""
MATCHED_FLOPS = 1.05
"""Runs whose FLOPs are within this ratio are matched in compute."""
DIVERGED = 1.5
_DIVERGED_BY = 0.5
"""A diverged loss must also exceed the usual by this much, since near 0 any ratio is ordinary."""


@dataclass(frozen=True)
class Result:
    """The final loss of one run. Results that share a `trunk` are cooldowns of one run.

    A diverged run may be passed with a loss of NaN: it is left out of the fit and listed.
    `tuning_regret` is the share of its loss that the best hyperparameters would be expected to
    save.
    """

    arm: str
    flops: float
    loss: float
    seed: int | str = 0
    rung: int | str | None = None
    trunk: int | str | None = None
    params: float | None = None
    tokens: float | None = None
    seconds: float | None = None
    tuning_regret: float | None = None

    def with_regret(self, more: float) -> "Result":
        return replace(self, tuning_regret=(self.tuning_regret or 0) + more or None)

    @property
    def tuning_error(self) -> float:
        """The root mean square of the share of the loss that imperfect tuning costs.

        The error in the log learning rate is normal, and the loss is quadratic in it. So the cost
        is the regret times a chi-squared variable, whose mean square is 3.
        """
        return min(math.sqrt(3) * (self.tuning_regret or 0), 0.5)


def is_positive(value: float | None) -> bool:
    """Return whether a measurement exists and has a logarithm."""
    return value is not None and math.isfinite(value) and value > 0


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def levels(values: Iterable[float]) -> list[float]:
    """Return the sorted logs of the distinct values, with near ties merged."""
    distinct: list[float] = []
    for value in sorted(map(math.log, values)):
        if not distinct or value - distinct[-1] > SAME_COMPUTE:
            distinct.append(value)
    return distinct


def describe(result: Result) -> str:
    rung = "" if result.rung is None else f", rung {result.rung}"
    return f"{result.arm} (seed {result.seed}{rung}, {result.flops:.3g} FLOPs)"


def usable_results(results: Iterable[Result]) -> tuple[list[Result], list[str]]:
    """Return the results that can be fitted, and a warning for each of the others."""
    usable: dict[Result, None] = {}
    notes = []
    for result in results:
        if not (is_positive(result.loss) and is_positive(result.flops)):
            notes.append(
                f"Left out {describe(result)}, whose loss is {result.loss}. "
                "Leaving out a diverged run flatters its arm."
            )
        elif result in usable:
            notes.append(f"Left out an exact repeat of {describe(result)}.")
        else:
            usable[result] = None
    if not usable:
        raise UserError("No run has finished with a loss, so there is nothing to fit. Run some.")
    return list(usable), notes


def without_diverged(results: list[Result]) -> tuple[list[Result], list[str]]:
    """Leave out the runs that end far above their own arm's runs of no more compute.

    At one size there is no curve for such a run to distort, so it counts against its arm.
    """
    if is_one_size(results):
        return results, []
    diverged: dict[Result, None] = {}
    for runs in grouped(results, lambda result: result.arm).values():
        runs.sort(key=lambda run: run.flops)
        flops, losses = np.array([(run.flops, run.loss) for run in runs]).T
        ends = np.searchsorted(flops, MATCHED_FLOPS * flops, side="right")
        for index in np.flatnonzero(losses > DIVERGED * np.minimum.accumulate(losses)[ends - 1]):
            usual = np.median(np.delete(losses[: ends[index]], index))
            if _is_far_above(losses[index], usual):
                diverged[runs[index]] = None
        # The cheapest run has no such peers, so the next rung and the other arms stand in.
        others = (run for run in results if run is not runs[0])
        peers = [run.loss for run in others if run.flops <= MATCHED_FLOPS * flops[0]]
        if ends[0] == 1 < len(runs) and peers and _is_far_above(losses[0], max(losses[1], *peers)):
            diverged[runs[0]] = None
    notes = [
        f"Left out {describe(run)} as diverged: its loss, {run.loss:.4g}, is over {DIVERGED} "
        "times that of comparable runs. Leaving it out flatters its arm."
        for run in diverged
    ]
    return [result for result in results if result not in diverged], notes


def _is_far_above(loss: float, usual: float) -> bool:
    return loss > max(DIVERGED * usual, usual + _DIVERGED_BY)


def check_floor(floor: float | None, lowest: float) -> None:
    if floor is not None and not 0 <= floor < lowest:
        raise UserError(
            f"--floor is {floor}. Choose from 0 to below the lowest loss, {lowest:.5g}."
        )


def is_one_size(results: list[Result]) -> bool:
    """Return whether no arm has two amounts of compute."""
    arms = grouped(results, lambda result: result.arm).values()
    spent = ([result.flops for result in own] for own in arms)
    return all(max(own) <= MATCHED_FLOPS * min(own) for own in spent)
