"""Turn what measure.py played into results/: a row for each play and a figure. Print tables."""

import csv
import json
from pathlib import Path
from statistics import fmean, stdev

import matplotlib.pyplot as plt
from measure import PLAYS, file_of
from scipy import stats

from kimijax.config.base import Raw

RESULTS = Path(__file__).parent / "results"
SEEDS = range(3)
GIVEN_TIME = ("single_10", "discard_10")
COSTS = ("critical_steps", "total_steps", "tokens", "tool_calls", "subagents", "failed_subagents")


def read(file: Path) -> list[Raw]:
    return [{"solved": episode["f1"] == 1, **episode} for episode in json.loads(file.read_text())]


def episodes(seed: int, arm: str, search: str = "wide") -> list[Raw]:
    """At the budget that it was trained for."""
    return read(file_of(seed, arm, search, budget=PLAYS[arm][0][1]))


def means(key: str, *play: str) -> list[float]:
    return [fmean(episode[key] for episode in episodes(seed, *play)) for seed in SEEDS]


def interval(values: list[float], style: str) -> str:
    mean = fmean(values)
    half = stats.t.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5
    return f"{mean:{style}} ({mean - half:{style}} to {mean + half:{style}})"


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def ledgers(search: str) -> None:
    show(search, "solved", "against parl", "f1", *COSTS, "repeated_calls", "seconds")
    for arm in (arm for arm, plays in PLAYS.items() if search in dict(plays)):
        solved = means("solved", arm, search)
        gaps = [a - b for a, b in zip(solved, means("solved", "parl", search), strict=True)]
        rest = ("f1", *COSTS, "repeated_calls", "seconds")
        figures = (f"{fmean(means(key, arm, search)):.2f}" for key in rest)
        show(arm, ", ".join(f"{s:.0%}" for s in solved), interval(gaps, "+.0%"), *figures)


def at_equal_quality(arm: str, fewest: int) -> None:
    """The arm's costs over the swarm's, on the tasks that both get exactly right."""
    ratios: dict[str, list[float]] = {key: [] for key in COSTS[:4]}
    counts = []
    for seed in SEEDS:
        plays = (episodes(seed, name) for name in (arm, "parl"))
        pairs = [p for p in zip(*plays, strict=True) if all(e["solved"] for e in p)]
        pairs = [pair for pair in pairs if pair[0]["items"] >= fewest]
        counts.append(len(pairs))
        if pairs:
            for key, values in ratios.items():
                values.append(sum(a[key] for a, _ in pairs) / sum(b[key] for _, b in pairs))
    figures = (interval(v, ".2f") if len(v) > 1 else "" for v in ratios.values())
    show(arm, f"{fewest} to 9 cities", counts, *figures)


def draw() -> None:
    _, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained")
    for arm in ("parl", "sft", "single", "discard", *GIVEN_TIME):
        played, sizes = [e for seed in SEEDS for e in episodes(seed, arm)], range(3, 10)
        for axes, key in (left, "solved"), (right, "critical_steps"):
            values = [fmean(e[key] for e in played if e["items"] == n) for n in sizes]
            axes.plot(sizes, values, "o-", label=arm)
    left.set(xlabel="Cities in the task", ylabel="Share solved")
    right.set(xlabel="Cities in the task", ylabel="Critical steps")
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    plt.savefig(RESULTS / "quality.svg", metadata={"Date": None})


def write_rows() -> None:
    rows = [
        {"arm": arm, "search": search, "budget": budget, "seed": seed}
        | {key: round(fmean(e[key] for e in played), 4) for key in played[0]}
        for arm, plays in PLAYS.items()
        for search, budget in plays
        for seed in SEEDS
        for played in [read(file_of(seed, arm, search, budget))]
    ]
    with (RESULTS / "ledgers.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    RESULTS.mkdir(exist_ok=True)
    write_rows()
    draw()
    ledgers("wide")
    ledgers("chain")
    show("over parl", "tasks", "pairs", *COSTS[:4])
    for arm in GIVEN_TIME:
        for fewest in (3, 7):
            at_equal_quality(arm, fewest)
