"""The best value of a swept setting, the best size at each budget, and the regret of each."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kimijax.display.formatting import abridged
from kimijax.fit.observations import Result, grouped

# How far the true optimum may be from the one found, in steps of the grid.
_INSIDE = 1 / 3
_BEYOND_THE_EDGE = 1.5, 5.0
_SAME_BUDGET = 1.2
_OTHER_SIZE = 1.5


@dataclass(frozen=True)
class Profile:
    """A profile holds the losses of one arm at one point, with a single setting varied."""

    losses: dict[float, float | None]
    """The losses by rising value: infinite if diverged, NaN if failed, and None until run."""

    @property
    def complete(self) -> bool:
        return None not in self.losses.values()

    @property
    def _measured(self) -> dict[float, float]:
        losses = self.losses.items()
        return {at: loss for at, loss in losses if loss is not None and not math.isnan(loss)}

    @property
    def best(self) -> float | None:
        """The value with the lowest loss, if any run finished."""
        finished = {at: loss for at, loss in self._measured.items() if math.isfinite(loss)}
        return min(finished, key=finished.__getitem__, default=None)

    @property
    def on_edge(self) -> bool:
        """Whether no worse value has been seen on one side of the best."""
        return self.best is not None and self.best in (min(self._measured), max(self._measured))

    @property
    def _around(self) -> tuple[np.ndarray, np.ndarray]:
        """The log values and the losses of the best and of its neighbours that finished."""
        assert self.best is not None
        index = list(self._measured).index(self.best)
        near = list(self._measured.items())[max(index - 1, 0) : index + 2]
        values, losses = np.array([pair for pair in near if math.isfinite(pair[1])]).T
        return np.log(values), losses

    @property
    def optimum(self) -> float | None:
        """The lowest point of a parabola in log value through the best and its neighbours."""
        if self.best is None or len(self._around[0]) < 3:
            return self.best
        curvature, slope, _ = np.polyfit(*self._around, 2)
        return math.exp(-slope / (2 * curvature))

    @property
    def spread(self) -> float:
        """The expected error of the log of `optimum`."""
        step = float(np.diff(np.log(list(self.losses))).mean())
        return step * (self._steps_beyond() if self.on_edge else _INSIDE)

    def _steps_beyond(self) -> float:
        """Return how many steps outside the grid a parabola through its edge has its minimum."""
        losses = list(self._measured.values())[:: 1 if self.best == min(self._measured) else -1]
        if len(losses) < 3 or not math.isfinite(losses[2]):
            return float(np.mean(_BEYOND_THE_EDGE))
        last, before = np.diff(losses[:3])
        steps = (3 * last - before) / (2 * (before - last)) if before > last else math.inf
        return float(np.clip(steps, *_BEYOND_THE_EDGE))

    @property
    def curvature(self) -> float:
        """The share of the loss that a unit of squared error in the log value costs."""
        logs, losses = self._around
        if len(logs) == 3:
            return float(np.polyfit(logs, losses, 2)[0] / losses.min())
        if len(logs) == 1:
            return 0.0
        # One neighbour fixes a parabola only if its lowest point is assumed.
        step, beyond = np.ptp(logs), self.spread if self.on_edge else 0.0
        return float(np.ptp(losses) / losses.min() / ((step + beyond) ** 2 - beyond**2))

    @property
    def regret(self) -> float:
        """The share of the loss that the optimum would be expected to save over the best tried."""
        assert self.best and self.optimum
        if len(self.losses) == 1:
            return 0.0
        residual = self.spread if self.on_edge else math.log(self.best / self.optimum)
        return self.curvature * residual**2


def budgets(results: Iterable[Result]) -> list[list[Result]]:
    """Group runs within 20% in FLOPs. The fullest window goes first, so strays split no budget."""
    left = sorted(results, key=lambda result: result.flops)
    found = []
    while left:
        flops = np.array([result.flops for result in left], dtype=float)
        ends = np.searchsorted(flops, _SAME_BUDGET * flops, side="right")
        start = int(np.argmax(ends - np.arange(len(left))))
        found.append(left[start : ends[start]])
        del left[start : ends[start]]
    return sorted(found, key=lambda runs: runs[0].flops)


def best_sizes(results: Sequence[Result]) -> tuple[list[Result], list[str]]:
    """Reduce an IsoFLOP grid to its frontier, with a note. Other designs are returned whole."""
    if not results or not all(result.params for result in results):
        return list(results), []
    by_budget = budgets(results)
    if not _is_grid(by_budget):
        return list(results), []
    kept, warnings = frontier({f"{runs[0].flops:.3g} FLOPs": runs for runs in by_budget})
    note = (
        "Several sizes share each budget, so each arm is represented by its best size there: "
        f"{len(kept):,} of {len(results):,} runs."
    )
    return kept, [note, *warnings]


def frontier(
    by_budget: Mapping[str, Sequence[Result]], *, higher_is_better: bool = False
) -> tuple[list[Result], list[str]]:
    """Return all seeds of each arm's best size at each named budget, and any warnings.

    Each budget becomes a rung. What a size between or beyond those that ran might have saved is
    added to the runs' regret.
    """
    kept, edges = [], []
    for budget, runs in by_budget.items():
        for arm, own in grouped(runs, lambda run: run.arm).items():
            sizes = dict(sorted(grouped(own, lambda run: run.params or 1.0).items()))
            means = [mean_loss(seeds) for seeds in sizes.values()]
            losses = np.subtract(max(1, *means) + 1e-12, means) if higher_is_better else means
            profile = Profile(dict(zip(sizes, losses, strict=True)))
            if profile.best:
                seeds = [run.with_regret(profile.regret) for run in sizes[profile.best]]
                kept += [dataclasses.replace(run, rung=budget, trunk=None) for run in seeds]
                edges += [f"{arm} at {budget}"] * profile.on_edge
    warning = f"The best size is the smallest or largest that ran for {abridged(edges)}. Add sizes."
    return kept, [warning] * bool(edges)


def mean_loss(seeds: Iterable[Result]) -> float:
    return statistics.fmean(result.loss for result in seeds)


def _is_grid(by_budget: list[list[Result]]) -> bool:
    """Tell an IsoFLOP grid from a ladder with several budgets, whose ends do not overlap."""
    several = [_has_several_sizes(runs) for runs in by_budget]
    share = np.average(several, weights=[len(runs) for runs in by_budget])
    return bool(share >= 0.95 or (share > 0.5 and (several[0] or several[-1])))


def _has_several_sizes(runs: list[Result]) -> bool:
    arms = grouped(runs, lambda run: run.arm).values()
    sizes = ([run.params or 0 for run in own] for own in arms)
    return any(max(own) >= _OTHER_SIZE * min(own) for own in sizes)
