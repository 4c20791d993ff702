"""Finds confounders: columns that the fit does not read, but in which the runs differ."""

import shlex
from collections.abc import Collection, Iterable, Iterator

from kimijax.display.formatting import abridged
from kimijax.errors import UserError
from kimijax.fit.observations import grouped
from kimijax.fit.tables.columns import SWEPT, column_kind, is_plain_loss, is_study, words
from kimijax.fit.tables.entries import Entry, Value, by_arm, repeats
from kimijax.fit.tables.sheet import TABLE

_SCORED = {"eval", "evaluation", "val", "validation", "test"}


def check_comparable(entries: list[Entry], names: Iterable[str]) -> Iterator[str]:
    """Refuse runs that may be scored on different data. Warn if they probably are not."""
    arms = by_arm(entries)
    for name in names:
        if column_kind(name) not in ("data", "length") or len(_values(entries, name)) < 2:
            continue
        mixed = {arm: rows for arm, rows in arms.items() if len(_values(rows, name)) > 1}
        for arm, rows in mixed.items():
            if not _follows_size(rows, name):
                runs = f"the runs of {arm}" if len(arms) > 1 else "the runs"
                raise _refusal(rows, name, f"{runs} differ in", "which changes what a loss means")
        # A measure such as c4_val_loss names its text, so the column is then of training data.
        is_scored_on = words(name) & _SCORED or is_plain_loss(entries[0].sheet.columns["loss"].name)
        if not mixed and column_kind(name) == "data" and is_scored_on:
            raise UserError(
                f"the arms differ in the column {name!r} ({_listed(_values(entries, name))}), so "
                "their losses may not compare. If all were measured on the same text in the same "
                f"unit, say so with --ignore {shlex.quote(name)}."
            )
        yield (
            f"The {'sizes' if mixed else 'arms'} differ in {name!r} "
            f"({_listed(_values(entries, name))}). Their losses compare only if all were measured "
            "on the same text in the same unit."
        )


def between_arms(entries: list[Entry], names: Iterable[str]) -> Iterator[str]:
    """Name the other columns that have one value in each arm, and not the same in all."""
    arms = by_arm(entries).values()
    differing = [
        f"{name} ({_listed(values)})"
        for name in names
        if column_kind(name) in ("unknown", "step") and name != TABLE
        if len(values := _values(entries, name)) > 1
        if all(len(_values(rows, name)) == 1 for rows in arms)
    ]
    if differing and len(entries) > len(arms) and not is_study(entries[0].sheet.cells.header):
        yield f"The arms also differ in {abridged(differing)}. The verdict counts all of that."


def diverged_runs(entries: list[Entry]) -> Iterator[str]:
    """Warn of an arm that is flattered by leaving out diverged runs. A sweep is expected to."""
    for arm, rows in by_arm(entries).items():
        names = (name for name in rows[0].settings if column_kind(name) == "lr")
        is_swept = any(len(_values(rows, name)) > 1 for name in names)
        if (lost := sum(row.diverged for row in rows)) and not is_swept:
            yield f"{lost} of the {len(rows)} runs of {arm} diverged. Leaving them out flatters it."


def check_one_size(entries: list[Entry], names: Iterable[str]) -> None:
    """Refuse runs of one arm that differ in more than their seeds, if their compute is unknown."""
    for name in (name for name in names if column_kind(name) in (*SWEPT, "step")):
        for rows in by_arm(entries).values():
            if len(_values(rows, name)) > 1:
                raise UserError(
                    f"the runs of {rows[0].result.arm} differ in the column {name!r} "
                    f"({_listed(_values(rows, name))}), and the table does not give their compute. "
                    "Add a flops column, or choose one value with --where."
                )


def check_splits(entries: list[Entry], names: Iterable[str], tuned: Collection[str]) -> None:
    """Refuse a column that alone tells apart rows of one arm, size and seed.

    A number may follow the `tuned` settings, as the count of steps follows the batch size.
    """
    same_run = repeats(entries)
    same_setting = [
        rows
        for each in same_run
        for rows in grouped(each, lambda row: tuple(map(row.settings.get, tuned))).values()
        if len(rows) > 1
    ]
    for name in sorted(names, key=lambda name: name == TABLE) if same_run else ():
        if column_kind(name) != "unknown" or name in tuned:
            continue
        values = _values(entries, name)
        is_number = all(isinstance(value, float) for value in values if value)
        groups = same_setting if is_number or name == TABLE else same_run
        split = [rows for rows in groups if len(_values(rows, name)) > 1]
        # A setting takes a few values again and again. A name or a measurement does not.
        most = min(len(entries) / 2, 2 * max(map(len, same_run)) if is_number else len(entries))
        if split and (name == TABLE or len(values) <= most):
            by_value = {row.settings[name]: row.place for row in split[0] if name in row.settings}
            pair = " and ".join(list(by_value.values())[:2])
            subject = f"{pair} have the same size and seed, but differ in"
            raise _refusal(split[0], name, subject, "which the fit does not read")


def repeated_seeds(entries: list[Entry]) -> Iterator[str]:
    """Warn of rows that repeat an arm, size and seed. Without a seed column they count as seeds."""
    found = [
        rows
        for rows in repeats(entry for entry in entries if "seed" in entry.sheet.columns)
        if len({row.result.loss for row in rows}) > 1
    ]
    if found:
        yield (
            f"{sum(map(len, found)):,} rows share their arm, size and seed with another, such as "
            f"{found[0][0].place} and {found[0][1].place}. They are fitted as repeats of one run."
        )


def _follows_size(rows: list[Entry], name: str) -> bool:
    """Return whether a column depends only on size, as a sequence length or a data shard may."""
    sizes = grouped(rows, lambda row: row.result.rung or row.result.params or row.result.flops)
    if any(len(_values(same, name)) > 1 for same in sizes.values()):
        return False
    return column_kind(name) == "length" or len(_values(rows, name)) == len(sizes) > 2


def _refusal(rows: list[Entry], name: str, subject: str, why: str) -> UserError:
    values = _values(rows, name)
    column, test = shlex.quote(name), shlex.quote(f"{name}={_shown(values[0])}")
    best = f", keep the best with --best-of {column}" if column_kind(name) == "unknown" else ""
    return UserError(
        f"{subject} the column {name!r} ({_listed(values)}), {why}. Fit one value with --where "
        f"{test}, compare its values with --column arm={column}{best}, or pool them with "
        f"--ignore {column}."
    )


def _values(rows: Iterable[Entry], name: str) -> list[Value]:
    """Return a column's distinct values. A missing data set counts as a value of its own."""
    is_text = column_kind(name) == "data"
    own = (row.settings.get(name, "") for row in rows if is_text or name in row.settings)
    return list(dict.fromkeys(own))


def _shown(value: Value) -> str:
    return value if isinstance(value, str) else f"{value:.12g}"


def _listed(values: list[Value]) -> str:
    return abridged([_shown(value) or "blank" for value in values], 4)
