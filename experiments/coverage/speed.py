"""Processor time of a verdict and of a law, on a short ladder and on 1,000 runs."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from simulate import FULL, PAIRED

from kimijax.fit import compare, fit_power_law


def timed(name: str, work: Callable[[], object]) -> None:
    start = time.process_time()
    work()
    print(f"{name}: {time.process_time() - start:.3f} s")


def main() -> None:
    rng = np.random.default_rng(0)
    short = PAIRED.study(1, rng)
    long = replace(FULL, rungs=10, budgets=(1, 2, 4, 8, 16)).study(10, rng)
    timed(f"verdict, {len(short)} runs", lambda: compare(short, "baseline").to_raw())
    timed(f"verdict, {len(long)} runs", lambda: compare(long, "baseline").to_raw())
    timed(f"power law, {len(long)} runs", lambda: fit_power_law(long))


if __name__ == "__main__":
    main()
