"""The block sizes that `doctor` found fastest on this kind of device."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax

from pallas_kernels import backends, store
from pallas_kernels.problems import Problem


def remember(problem: Problem, backend: str, tiles: Any) -> bool:
    """False if the cache cannot be written."""
    path = _folder(problem, backend) / f"{store.digest(problem)}.json"
    return store.write(path, {"problem": dataclasses.asdict(problem), "tiles": tiles._asdict()})


def recall(problem: Problem, backend: str) -> Any:
    """The tiles of the most similar problem that was tuned, or else the defaults."""
    candidates = backends.module(problem.op, backend).CANDIDATES
    tuned = [
        (_distance(problem, record["problem"]), tiles)
        for record in map(store.read, sorted(_folder(problem, backend).glob("*.json")))
        for tiles in candidates
        if tiles._asdict() == record.get("tiles")
    ]
    return min(tuned)[1] if tuned else candidates[0]


def _folder(problem: Problem, backend: str) -> Path:
    return store.folder(jax.local_devices()[0]) / f"tiles-{problem.op}-{backend}-{problem.dtype}"


def _distance(problem: Problem, other: dict[str, Any]) -> float:
    """Each doubling of a size counts one, and so does each option that differs."""
    return sum(
        abs(math.log2(ours / other[name])) if type(ours) is int else ours != other[name]
        for name, ours in dataclasses.asdict(problem).items()
    )
