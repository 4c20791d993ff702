"""Where each result sits in the ladder, which says whose noise it shares.

Other trainers' tables may name neither rungs nor trunks, so what is missing is inferred.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.optimize import linear_sum_assignment

from kimijax.fit.results import Result

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

SAME_COMPUTE = 0.02
"""Log FLOPs closer than this count as equal."""


@dataclass(frozen=True)
class Row:
    """A result and its place. All arms and seeds at one `size` and `branch` form a point."""

    result: Result
    size: int
    branch: int

    @property
    def trunk(self) -> Hashable:
        named = self.result.trunk
        return (self.result.arm, self.result.seed, self.size, named)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def levels(values: Iterable[float]) -> list[float]:
    """The logs of the distinct values, in order, with near ties merged."""
    distinct: list[float] = []
    for value in sorted(map(math.log, values)):
        if not distinct or value - distinct[-1] > SAME_COMPUTE:
            distinct.append(value)
    return distinct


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


def _points(results: Sequence[Result], *, in_order: bool) -> list[list[Result]]:
    """Line up each arm's and seed's runs with their counterparts, by nearest compute."""
    every = grouped(results, lambda result: (result.arm, result.seed)).values()
    longest, *others = sorted(every, key=len, reverse=True)
    points = [[result] for result in longest]
    gaps = np.diff(levels(result.flops for result in longest))
    reach = float(np.median(gaps)) / 2 if len(gaps) else math.inf
    for series in others:
        matches = dict(enumerate(range(len(series))))
        if not (in_order and len(series) == len(points) == len(longest)):
            matches = _match(series, [point[0] for point in points], reach)
        for index, result in enumerate(series):
            if index in matches:
                points[matches[index]].append(result)
            else:
                points.append([result])
    return sorted(points, key=lambda point: point[0].flops)


def _match(series: Sequence[Result], anchors: Sequence[Result], reach: float) -> dict[int, int]:
    ours = np.log([[result.flops, result.params or 1] for result in series])
    theirs = np.log([[result.flops, result.params or 1] for result in anchors])
    compute_gap, size_gap = np.abs(ours[:, None] - theirs).transpose(2, 0, 1)
    cost = np.minimum(compute_gap, reach) ** 2 + 0.01 * size_gap**2
    pairs = zip(*linear_sum_assignment(cost), strict=True)
    return {int(i): int(j) for i, j in pairs if compute_gap[i, j] < reach}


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

    Evenly spaced FLOPs are taken for a plain ladder. A wrong guess costs little, since the noise
    that branches share is then estimated as near zero.
    """
    if len(logs) >= 6 and np.ptp(np.diff(logs)) > 2 * SAME_COMPUTE:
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
