"""Assigns each result to a model size and a token budget, which group the random effects.

Other trainers' tables may name neither rungs nor trunks, so what is missing is inferred.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from kimijax.fit.observations import SAME_COMPUTE, Result, grouped, levels

_MOST_TILED = 200


@dataclass(frozen=True)
class Row:
    """A result with its position. All arms and seeds at one `size` and `branch` form a point."""

    result: Result
    size: int
    branch: int

    @property
    def rung(self) -> int | str:
        """The name of its size, or else the size's number from 1."""
        return self.size + 1 if self.result.rung is None else self.result.rung

    @property
    def trunk(self) -> Hashable:
        return (self.result.arm, self.result.seed, self.size, self.result.trunk)


def place(results: Sequence[Result]) -> list[Row]:
    """Number sizes and their token budgets from the cheapest up, whatever the input's order."""
    results = sorted(results, key=lambda r: (r.flops, r.params or 0, r.arm, str(r.seed), r.loss))
    if all(result.rung is not None for result in results):
        rungs = grouped(results, lambda result: result.rung).values()
        sizes = [_points(rung, in_order=True) for rung in rungs]
    else:
        sizes = _infer_sizes(_points(results, in_order=False))
    return [
        Row(result, size, branch)
        for size, points in enumerate(sizes)
        for branch, point in enumerate(points)
        for result in point
    ]


def log_token_ratios(rows: Sequence[Row]) -> np.ndarray:
    """Return each row's centred log tokens per parameter, or zeros unless two sizes have budgets.

    All arms at a point share one ratio. Without both counts, every size's smallest budget is
    assumed to have the same ratio.
    """
    by_size = grouped(rows, lambda row: row.size).values()
    sizes = [grouped(own, lambda row: row.branch) for own in by_size]
    if sum(len(points) > 1 for points in sizes) < 2:
        return np.zeros(len(rows))
    is_sized = all(row.result.params and row.result.tokens for row in rows)
    found = {}
    for points in sizes:
        first = points[min(points)][0].result.flops
        for branch, own in points.items():
            runs = [row.result for row in own]
            ratios = [
                (r.tokens or 1) / (r.params or 1) if is_sized else r.flops / first for r in runs
            ]
            found[own[0].size, branch] = np.log(ratios).mean()
    logs = np.array([found[row.size, row.branch] for row in rows])
    return logs - logs.mean() if np.ptp(logs) > SAME_COMPUTE else np.zeros(len(rows))


def _points(results: Sequence[Result], *, in_order: bool) -> list[list[Result]]:
    """Line up each arm's and seed's runs with their counterparts, by nearest compute."""
    longest, *others = sorted(_series(results), key=len, reverse=True)
    points = [list(repeats) for repeats in longest]
    gaps = np.diff(levels(repeats[0].flops for repeats in longest))
    reach = float(np.median(gaps)) / 2 if len(gaps) else math.inf
    for series in others:
        matches = dict(enumerate(range(len(series))))
        if not (in_order and len(series) == len(points) == len(longest)):
            matches = _match(series, points, reach)
        for index, repeats in enumerate(series):
            if index in matches:
                points[matches[index]] += repeats
            else:
                points.append(repeats)
    return sorted(points, key=lambda point: point[0].flops)


def _series(results: Sequence[Result]) -> list[list[list[Result]]]:
    """Split the results into series, each of which has every point of the ladder at most once.

    Repeats of a run stay together, so that none is paired by chance. Seeds whose FLOPs differ form
    separate series, unless every run has a seed of its own.
    """
    uses = Counter((result.arm, result.seed) for result in results)

    def series_of(repeats: list[Result]) -> Hashable:
        key = repeats[0].arm, repeats[0].seed
        return key if uses[key] > 1 else repeats[0].arm

    runs = grouped(results, lambda result: (result.arm, result.flops, result.params))
    return list(grouped(runs.values(), series_of).values())


def _match(series: list[list[Result]], points: list[list[Result]], reach: float) -> dict[int, int]:
    """Pair the runs and points that are each other's nearest, mainly by compute."""
    ours, theirs = (
        np.log([[runs[0].flops, runs[0].params or 1] for runs in side]) * [1, 0.1]
        for side in (series, points)
    )
    _, nearest = scipy.spatial.KDTree(theirs).query(ours)
    _, back = scipy.spatial.KDTree(ours).query(theirs)
    return {
        i: int(j)
        for i, j in enumerate(nearest)
        if back[j] == i and abs(ours[i, 0] - theirs[j, 0]) < reach
    }


def _infer_sizes(points: list[list[Result]]) -> list[list[list[Result]]]:
    """Group points into model sizes: by trunk, by parameters, or by a pattern in their FLOPs."""
    if all(point[0].trunk is not None for point in points):
        return list(grouped(points, lambda point: point[0].trunk).values())
    if all(point[0].params is not None for point in points):
        return list(grouped(points, lambda point: point[0].params).values())
    tiles = _tiles([math.log(point[0].flops) for point in points])
    return [[points[index] for index in tile] for tile in tiles]


def _tiles(logs: list[float]) -> list[list[int]]:
    """Split log FLOPs into copies of one pattern, as the same budgets at each size would give.

    Evenly spaced FLOPs are taken for a plain ladder. A wrong guess costs little, since the variance
    that branches share is then estimated as near zero.
    """
    if 6 <= len(logs) <= _MOST_TILED and np.ptp(np.diff(logs)) > 2 * SAME_COMPUTE:
        nearby = [log - logs[0] for log in logs[1:12] if 0 < log - logs[0] < math.log(20)]
        for count in range(min(5, len(logs) // 3), 1, -1):
            if len(logs) % count:
                continue
            for pattern in itertools.combinations(nearby, count - 1):
                if tiles := _tile_with(logs, (0.0, *pattern)):
                    return tiles
    return [[index] for index in range(len(logs))]


def _tile_with(logs: list[float], pattern: Sequence[float]) -> list[list[int]] | None:
    left = dict(enumerate(logs))
    tiles: list[list[int]] = []
    while left:
        start = min(left.values())
        tiles.append([])
        for offset in pattern:
            gap, index = min((abs(log - start - offset), index) for index, log in left.items())
            if gap > SAME_COMPUTE:
                return None
            tiles[-1].append(index)
            del left[index]
    return tiles
