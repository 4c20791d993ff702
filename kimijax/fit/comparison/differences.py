"""Compares arms at one size, by each arm's difference from the baseline, paired by seed."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, NoReturn

from kimijax.display.formatting import with_warnings
from kimijax.errors import UserError
from kimijax.fit.comparison.verdict import DifferenceVerdict, Outcome, conclusion
from kimijax.fit.grouping import Row
from kimijax.fit.intervals import difference
from kimijax.fit.observations import Result, grouped


@dataclass(frozen=True)
class Differences:
    """The verdicts on all arms where there is no curve to convert a score into compute."""

    baseline: str
    verdicts: dict[str, DifferenceVerdict]
    warnings: list[str]

    def predict(self, arm: str, flops: float) -> NoReturn:
        raise UserError("Runs of one size fit no law, so they predict nothing. Add rungs.")

    def to_raw(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        return with_warnings((each.summary() for each in self.verdicts.values()), self.warnings)


def differences(
    rows: list[Row], baseline: str, warnings: Iterable[str], *, of_errors: bool
) -> Differences:
    """Compare each arm at its largest point in common with the baseline, preferably with seeds.

    If the losses are error rates, the differences are converted back to ones of accuracy.
    """
    by_arm = {
        arm: grouped(own, lambda row: (row.size, row.branch))
        for arm, own in grouped(rows, lambda row: row.result.arm).items()
    }
    base, verdicts, notes = by_arm.pop(baseline), {}, list(warnings)
    for arm, own in by_arm.items():
        shared = {point: min(len(own[point]), len(base[point])) for point in own if point in base}
        if not shared:
            notes.append(f"{arm} has no verdict, as it shares no size with {baseline}.")
            continue
        _, point = max((seeds > 1, point) for point, seeds in shared.items())
        ours, theirs = ([row.result for row in side[point]] for side in (own, base))
        where = f" at {theirs[0].flops:.3g} FLOPs" if len(base) > 1 else ""
        verdicts[arm] = _verdict(ours, theirs, where, of_errors)
    if not verdicts:
        raise UserError(f"No arm shares a size with {baseline!r}. Run them at the same sizes.")
    return Differences(baseline, verdicts, notes)


def _verdict(
    own: list[Result], base: list[Result], where: str, of_errors: bool
) -> DifferenceVerdict:
    shared_error = math.hypot(
        *(statistics.fmean(run.tuning_error * run.loss for run in side) for side in (own, base))
    )
    gap = difference(_by_seed(own), _by_seed(base), shared_error=shared_error, discrete=of_errors)
    outcome: Outcome = "better" if gap.sign < 0 else "worse" if gap.sign else "cannot tell"
    if of_errors:
        low, high = (None if end is None else -end for end in (gap.high, gap.low))
        gap = replace(gap, value=-gap.value, low=low, high=high)

    if gap.low is not None:
        rest = f" (95%: {gap.low:+.3g} to {gap.high:+.3g}, from {gap.seeds} seeds)"
    elif gap.seeds > 1:
        rest = ". The seeds agree exactly, which gives no interval. Score more examples"
    else:
        rest = ". One seed cannot tell that from chance. Run three"
    sentence = (
        f"{conclusion(own[0].arm, base[0].arm, outcome)}: its {'score' if of_errors else 'loss'}"
        f"{where} differs by {gap.value:+.3g}{rest}."
    )
    return DifferenceVerdict(gap, outcome, sentence)


def _by_seed(runs: list[Result]) -> dict[Any, float]:
    """Key the losses by seed. Runs that repeat a seed get keys that pair with no other."""
    losses = {run.seed: run.loss for run in runs}
    return losses if len(losses) == len(runs) else {run: run.loss for run in runs}
