"""Leaves out the top of a real ladder, and predicts it from the rest."""

import contextlib
import csv
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path

from kimijax.errors import UserError
from kimijax.fit import Law, Result, compare, fit_isoflop, fit_params_tokens_law, fit_power_law

Split = tuple[list[Result], list[Result]]
LAWS: dict[str, Callable[[list[Result]], Law]] = {
    "power": fit_power_law,
    "power, no floor": partial(fit_power_law, floor=0.0),
    "params-tokens": fit_params_tokens_law,
    "same-exponent": partial(fit_params_tokens_law, same_exponent=True),
}


@dataclass(frozen=True)
class Trial:
    """One left-out run. `width` and `miss` are shares of its loss."""

    held: bool
    width: float
    miss: float
    reach: float  # its FLOPs over the most that were fitted


def trials(law: str, kept: list[Result], left_out: list[Result]) -> list[Trial]:
    if law == "comparison":
        comparison = compare(kept, kept[0].arm)
        guesses = [comparison.predict(run.arm, run.flops) for run in left_out]
    elif law == "isoflop":
        grid = fit_isoflop(kept)
        guesses = [grid.predict(flops=run.flops) for run in left_out]
    else:
        fitted = LAWS[law](kept)
        guesses = [
            fitted.predict(flops=r.flops, params=r.params, tokens=r.tokens) for r in left_out
        ]
    return [
        Trial(
            held=guess.low <= run.loss <= guess.high,
            width=(guess.high - guess.low) / run.loss,
            miss=abs(guess.loss / run.loss - 1),
            reach=run.flops / max(each.flops for each in kept),
        )
        for run, guess in zip(left_out, guesses, strict=True)
    ]


def read(path: Path) -> dict[str, dict[str, list[Result]]]:
    """The runs of each arm, in each data set that the table holds."""
    found: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    name = f"{path.parts[-4]}/{path.parent.name}" if path.name == "results.csv" else path.stem
    for row in csv.DictReader(path.read_text().splitlines()):
        params = float(row["params"])
        flops = float(row.get("flops") or 6 * params * float(row["tokens"]))
        tokens = float(row.get("tokens") or flops / (6 * params))
        loss = float(row.get("loss") or row["c4_val_loss"])
        arm, seed, rung = row.get("arm", ""), row.get("seed", 0), row.get("rung")
        run = Result(arm, flops, loss, seed, rung, params=params, tokens=tokens)
        found[row.get("train_set", name)][arm].append(run)
    return found


def cuts(values: list[float]) -> list[float]:
    """The largest size to keep: each but the top one, or among many sizes the 5th to 9th decile."""
    sizes = sorted(set(values))
    return sizes[:-1] if len(sizes) <= 10 else [sizes[len(sizes) * n // 10] for n in range(5, 10)]


def ladders(runs: list[Result]) -> list[list[Result]]:
    """What a law in compute describes: the runs at each number of tokens per parameter.

    Runs on no such lines are an IsoFLOP grid, and the best at each half decade is its ladder.
    """
    lines = defaultdict(list)
    for run in runs:
        lines[round(math.log2(run.tokens / run.params), 1)].append(run)
    if len(lines) <= 10:
        return list(lines.values())
    budgets = defaultdict(list)
    for run in runs:
        budgets[round(2 * math.log10(run.flops))].append(run)
    return [[min(own, key=lambda run: run.loss) for own in budgets.values()]]


def without_the_top(runs: list[Result], size: Callable[[Result], float]) -> Iterator[Split]:
    for cut in cuts([size(run) for run in runs]):
        yield [run for run in runs if size(run) <= cut], [run for run in runs if size(run) > cut]


def without_the_top_budgets(runs: list[Result]) -> Iterator[Split]:
    """What is predicted of each budget is the run nearest its best size."""
    optima = fit_isoflop(runs).optima
    best = [
        min(
            (run for run in runs if abs(math.log(run.flops / optimum.flops)) < 0.2),
            key=lambda run: abs(math.log(run.params / optimum.params)),
        )
        for optimum in optima
    ]
    for count in range(3, len(optima)):
        yield [run for run in runs if run.flops < 1.1 * optima[count - 1].flops], best[count:]


def splits(law: str, arms: dict[str, list[Result]]) -> Iterator[Split]:
    """A ladder loses its top rungs. A grid loses its largest models, then its costliest runs."""
    if law == "comparison":
        every = [run for runs in arms.values() for run in runs]
        spent = {run.rung: run.flops for run in every}
        yield from without_the_top(every, lambda run: spent[run.rung])
        return
    for runs in arms.values():
        if law == "isoflop":
            with contextlib.suppress(UserError):
                yield from without_the_top_budgets(runs)
        elif law.startswith("power"):
            for ladder in ladders(runs):
                yield from without_the_top(ladder, attrgetter("flops"))
        else:
            yield from without_the_top(runs, attrgetter("params"))
            yield from without_the_top(runs, attrgetter("flops"))


def backtest(law: str, arms: dict[str, list[Result]]) -> list[list[Trial]]:
    """The trials of every fit that the law accepts."""
    fits = []
    for kept, left_out in splits(law, arms):
        with contextlib.suppress(UserError):
            fits.append(trials(law, kept, left_out))
    return fits
