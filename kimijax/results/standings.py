"""The verdict of a study with RL, as sentences and tables."""

import collections
from collections.abc import Sequence

from kimijax.display.table import TextTable
from kimijax.fit.intervals import Mean
from kimijax.results.schema import BEFORE, Standing

MAIN_SCORES = {"accuracy": "Accuracy", "reward": "Reward", "length": "Tokens"}
_SHARES = ("accuracy", "cut_short", "failed")
_FINDINGS = {
    "accuracy": {1: "more accurate", -1: "less accurate"},
    "length": {1: "longer", -1: "shorter"},
}


def format_mean(name: str, mean: Mean | None, *, signed: bool = False) -> str:
    """Format a mean and its interval. A difference of shares is in percentage points."""
    if mean is None:
        return ""
    name, sign = name.removeprefix(BEFORE), "+" if signed else ""
    scale, places, unit = 1, 1 if name.startswith("length") else 3, ""
    if name.startswith(_SHARES):
        scale, places, unit = 100, 1, " points" if signed else "%"
    value, low, high = (
        f"{scale * (x or 0):{sign}z.{places}f}" for x in (mean.value, mean.low, mean.high)
    )
    return f"{value}{unit}" + (f" ({low} to {high})" if signed and mean.low is not None else "")


def _labelled(standings: Sequence[Standing]) -> list[tuple[str, Standing]]:
    """Name each standing by its arm, and by its rung and budget where there are several."""
    parts = [part for part in ("rung", "budget") if len({getattr(s, part) for s in standings}) > 1]
    return [(", ".join(getattr(s, part) for part in ("arm", *parts)), s) for s in standings]


def outcome(name: str, gap: Mean) -> str:
    """Return the word for a difference in `accuracy` or in `length`."""
    higher, lower = ("better", "worse") if name == "accuracy" else ("longer", "shorter")
    return {1: higher, -1: lower, 0: "cannot tell"}[gap.sign]


def sentences(standings: Sequence[Standing], baseline: str) -> list[str]:
    lines = []
    for label, standing in _labelled(standings):
        if gaps := standing.differences:
            accuracy, reward, length = (format_mean(n, gaps[n], signed=True) for n in MAIN_SCORES)
            accuracy += f", {outcome('accuracy', gaps['accuracy'])}"
            length += f", {outcome('length', gaps['length'])}"
            lines.append(
                f"{label} less {baseline}: accuracy {accuracy}; reward {reward}; tokens {length}."
            )
    return lines


def headline(standings: Sequence[Standing], baseline: str) -> str | None:
    gaps = {label: s.differences for label, s in _labelled(standings) if s.differences}
    if not gaps:
        return "What RL did, with no baseline to set it against." if standings else None
    found = collections.Counter(
        word
        for own in gaps.values()
        for name, words in _FINDINGS.items()
        if (word := words.get(own[name].sign))
    )
    if len(gaps) > 1:
        counts = [f"{n} {'is' if n == 1 else 'are'} {word}" for word, n in found.items()]
        tally = ", ".join(counts) or "none can be told from it"
        return f"Of {len(gaps)} arms against {baseline}, {tally}."
    [(arm, own)] = gaps.items()
    if not found:
        return f"Cannot tell {arm} from {baseline}, in accuracy or in length."
    undecided = "".join(f"; cannot tell their {n} apart" for n in _FINDINGS if not own[n].sign)
    return f"{arm} is {' and '.join(found)} than {baseline}{undecided}."


def final_table(standings: Sequence[Standing]) -> TextTable:
    rows = [
        [
            label,
            str(s.scores["accuracy"].seeds),
            *(format_mean(n, s.scores.get(when + n)) for n in MAIN_SCORES for when in (BEFORE, "")),
        ]
        for label, s in _labelled(standings)
    ]
    header = ["Arm", "Seeds"]
    header += (cell for name in MAIN_SCORES.values() for cell in (f"{name} before", "after"))
    return TextTable("scores", "Held-out means, before and after RL", header, rows, range(1, 8))


def differences_table(standings: Sequence[Standing], baseline: str) -> TextTable:
    title = f"Differences from {baseline}, with 95% intervals over seeds"
    return _changes(
        "score_differences", title, [(n, s.differences) for n, s in _labelled(standings)]
    )


def gains_table(standings: Sequence[Standing]) -> TextTable:
    title = "What RL added, with 95% intervals over seeds"
    return _changes("score_gains", title, [(n, s.gains) for n, s in _labelled(standings)])


def _changes(name: str, title: str, changes: list[tuple[str, dict[str, Mean]]]) -> TextTable:
    rows = [
        [label, *(format_mean(score, own.get(score), signed=True) for score in MAIN_SCORES)]
        for label, own in changes
        if own
    ]
    return TextTable(name, title, ["Arm", *MAIN_SCORES.values()], rows, range(1, 4))


def details_table(standings: Sequence[Standing]) -> TextTable:
    """Tabulate each environment's scores, and any others that were not always 0."""
    means = (item for standing in standings for item in standing.scores.items())
    nonzero = {name.removeprefix(BEFORE) for name, mean in means if mean.value}
    rows = [
        [
            score,
            label,
            format_mean(score, s.scores.get(BEFORE + score)),
            format_mean(score, s.scores[score]),
            format_mean(score, s.gains.get(score), signed=True),
            format_mean(score, s.differences.get(score), signed=True),
        ]
        for label, s in _labelled(standings)
        for score in s.scores
        if score in nonzero and score not in MAIN_SCORES
    ]
    header = ["Score", "Arm", "Before RL", "After", "Gain", "Difference from the baseline"]
    rows.sort(key=lambda row: row[0])
    return TextTable("other_scores", "Other scores, with 95% intervals", header, rows, range(2, 6))
