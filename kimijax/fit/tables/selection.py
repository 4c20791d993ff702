"""Keeps the last checkpoint of each run and the best setting of each sweep."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator

import numpy as np

from kimijax.display.formatting import abridged
from kimijax.fit.observations import DIVERGED, grouped
from kimijax.fit.optima import Profile
from kimijax.fit.tables.columns import column_kind
from kimijax.fit.tables.entries import Entry, budget, by_arm, model, points, repeats
from kimijax.fit.tables.sheet import TABLE

_EVENLY_SPACED = 4


def last_checkpoints(
    entries: list[Entry], column: str, names: Collection[str], tuned: Collection[str]
) -> Iterator[str]:
    """Keep the last step of each run, since only a trunk's branches cool down before it."""
    identity = [name for name in names if column_kind(name) == "identity"]
    learning_rates = [name for name in tuned if column_kind(name) == "lr"]
    fixed = [TABLE, *identity, *(name for name in tuned if name not in learning_rates)]
    untrunked = (entry for entry in entries if entry.result.trunk is None)
    steps = {entry: step for entry in untrunked if (step := _step(entry, column)) is not None}

    def run(entry: Entry) -> Hashable:
        return (model(entry), entry.result.seed, _setting(entry, fixed))

    ambiguous = False
    for rows in grouped(steps, run).values():
        # A logged learning rate follows its schedule, so it tells runs apart only as a last resort.
        steps_repeat = len({steps[row] for row in rows}) < len(rows)
        by_lr = steps_repeat or (not identity and len(set(map(budget, rows))) == 1)
        for series in _by_setting(rows, learning_rates if by_lr else []):
            own = {row: steps[row] for row in series}
            if len(set(own.values())) == 1:
                continue
            if not _is_one_run(own, is_named=bool(identity)):
                ambiguous |= series[0].result.params is not None
                continue
            last = max(own.values())
            for row in (row for row in series if own[row] < last):
                row.exclusion = f"its run goes on to a later {column} (--ignore {column} keeps it)"
    if ambiguous:
        yield (
            f"Rows of one size and seed differ in {column!r}, and are fitted as separate runs. "
            "If they are checkpoints, add a column 'run' that names their run."
        )


def best_settings(entries: list[Entry], tuned: Collection[str], sign: int) -> Iterator[str]:
    """At each point of a sweep, keep all seeds of the setting of lowest mean `sign` x loss.

    What a better value might have saved is added to their regret. Runs that diverged are passed
    too, since they close a search.
    """
    by_point = points(entries) if tuned else []
    swept = [name for name in tuned if _is_swept(name, entries, by_point)]
    if not swept:
        return
    if sign > 0:
        _mark_diverged([entry for entry in entries if not entry.exclusion])
    names = " and ".join(swept)
    tried: dict[str, int] = {}
    edges: dict[str, list[str]] = {}
    for point in by_point:
        arm = point[0].result.arm
        tried[arm] = max(tried.get(arm, 0), len(_by_setting(point, swept)))
        settings = _by_setting((row for row in point if not row.exclusion), swept)
        settings.sort(key=lambda rows: sign * statistics.fmean(row.result.loss for row in rows))
        for name in swept if sign > 0 and settings else ():
            if profile := _profile(point, settings[0][0], name, swept):
                for row in settings[0]:
                    row.result = row.result.with_regret(profile.regret)
                if profile.on_edge:
                    edges.setdefault(name, []).append(arm)
        for row in (row for rows in settings[1:] for row in rows):
            row.exclusion = f"another setting of {names} does better at its point"
    for name, places in edges.items():
        where = abridged([f"{count} of {arm}'s" for arm, count in Counter(places).items()])
        yield f"The best {name} is the lowest or highest tried at {where} points. Sweep further."
    if max(tried.values()) >= 2 * min(tried.values()):
        most, fewest = max(tried, key=tried.__getitem__), min(tried, key=tried.__getitem__)
        yield (
            f"The sweep over {names} favours {most}, which has up to {tried[most]} usable settings "
            f"at a point, over {fewest}, which has {tried[fewest]}."
        )


def _profile(point: list[Entry], best: Entry, name: str, swept: list[str]) -> Profile | None:
    """Return the profile along one setting, with the others at their best, if it has one."""
    others = [other for other in swept if other != name]
    line = (row for row in point if _setting(row, others) == _setting(best, others))
    losses: dict[float, float | None] = {}
    for rows in _by_setting(line, [name]):
        if not (isinstance(value := rows[0].settings.get(name), float) and value > 0):
            return None
        losses[value] = statistics.fmean(math.inf if r.exclusion else r.result.loss for r in rows)
    return Profile(dict(sorted(losses.items()))) if len(losses) > 1 else None


def _step(entry: Entry, column: str) -> float | None:
    """Return the step in a value such as 500 or checkpoint-500."""
    value = entry.settings.get(column, "")
    if isinstance(value, str):
        return float(digits[1]) if (digits := re.search(r"(\d+)\D*$", value)) else None
    return value


def _is_one_run(steps: dict[Entry, float], is_named: bool) -> bool:
    """Return whether rows of one model are checkpoints, and not runs of different lengths."""
    if len({budget(row) for row in steps}) == 1:
        return True
    paces = [budget(row) / step for row, step in steps.items() if step > 0]
    is_sized = next(iter(steps)).result.params is not None
    if not is_sized and not math.isclose(min(paces), max(paces), rel_tol=0.02):
        return False
    gaps = np.diff(sorted(set(steps.values())))
    return is_named or (len(gaps) + 1 >= _EVENLY_SPACED and len(set(gaps[:-1])) == 1)


def _is_swept(name: str, entries: list[Entry], by_point: list[list[Entry]]) -> bool:
    """Return whether a setting is swept, and not merely new in nearly every seeded run."""
    values, seeds = len(_by_setting(entries, [name])), {entry.result.seed for entry in entries}
    if values > len(entries) / 2 >= len(seeds) and not repeats(entries):
        return False
    return any(len(_by_setting(point, [name])) > 1 for point in by_point)


def _mark_diverged(entries: list[Entry]) -> None:
    """Exclude runs far above a run no larger, which works even where every setting diverged."""
    for rows in by_arm(entries).values():
        own = points(rows)
        best = np.array([min(row.result.loss for row in point) for point in own])
        params = np.array([point[0].result.params or 0 for point in own])
        budgets = np.array([budget(point[0]) for point in own])
        for point, size, spent in zip(own, params, budgets, strict=True):
            limit = DIVERGED * best[(params <= size) & (budgets <= spent)].min()
            for row in (row for row in point if row.result.loss > limit):
                row.exclusion = f"it diverged, to over {DIVERGED} times the loss of a run no larger"


def _setting(entry: Entry, names: Iterable[str]) -> Hashable:
    return tuple(map(entry.settings.get, names))


def _by_setting(rows: Iterable[Entry], names: Collection[str]) -> list[list[Entry]]:
    return list(grouped(rows, lambda row: _setting(row, names)).values())
