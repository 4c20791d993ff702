"""Ladders drawn from known laws, for counting how often a prediction interval holds a new run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kimijax.fit import Law, Result, fit_params_tokens_law, fit_power_law

NOISE = 0.002  # of log loss
REACHES = (1, 10, 100, 1000)


def chinchilla(params: float, tokens: float) -> float:
    return 1.82 + 478 / params**0.347 + 2143 / tokens**0.367


def kaplan(params: float, tokens: float) -> float:
    """The form of Kaplan et al. (2020), whose terms do not add and which has no floor."""
    return ((6.4e13 / params) ** (0.076 / 0.103) + 1.8e13 / tokens) ** 0.103


def two_powers(params: float, tokens: float) -> float:
    """A steep term that dies out along the ladder, over a shallow one."""
    compute = params * tokens / 2e15
    return 1.2 + 2.0 * compute**-0.06 + 0.6 * compute**-0.5


def broken(params: float, tokens: float) -> float:
    """Past the largest model, more params bring only 70% of what they promised."""
    return 0.7 * chinchilla(params, tokens) + 0.3 * chinchilla(min(params, 3e8), tokens)


@dataclass(frozen=True)
class World:
    """Six sizes over 900x in compute, at these tokens per parameter."""

    truth: Callable[[float, float], float]
    ratios: tuple[int, ...] = (20,)
    seeds: int = 1

    def run(self, params: float, ratio: int, seed: int, rng: np.random.Generator) -> Result:
        tokens = ratio * params
        loss = self.truth(params, tokens) * np.exp(rng.normal(0, NOISE))
        return Result("a", 6 * params * tokens, loss, seed, params=params, tokens=tokens)

    def fit(self, rng: np.random.Generator) -> Law:
        runs = [
            self.run(params, ratio, seed, rng)
            for params in np.geomspace(1e7, 3e8, 6)
            for ratio in self.ratios
            for seed in range(self.seeds)
        ]
        return fit_params_tokens_law(runs) if len(self.ratios) > 1 else fit_power_law(runs)

    def measure(self, tables: int) -> tuple[np.ndarray, np.ndarray]:
        """At each reach: the share of new runs held, and the median width over their loss."""
        rng = np.random.default_rng(0)
        held, widths = np.zeros((2, tables, len(REACHES)))
        for table in range(tables):
            law = self.fit(rng)
            for index, reach in enumerate(REACHES):
                run = self.run(3e8 * reach**0.5, 20, 0, rng)
                guess = law.predict(params=run.params, tokens=run.tokens)
                held[table, index] = guess.low <= run.loss <= guess.high
                widths[table, index] = (guess.high - guess.low) / run.loss
        return held.mean(axis=0), np.median(widths, axis=0)


GRID = (5, 20, 80)
WORLDS = {
    "Chinchilla's law, one ladder": World(chinchilla),
    "Chinchilla's law, a grid": World(chinchilla, GRID),
    "The same with 20 seeds, so pooled": World(chinchilla, GRID, seeds=20),
    "Two powers, one ladder": World(two_powers),
    "Kaplan's form, a grid": World(kaplan, GRID),
    "A break past the top, a grid": World(broken, GRID),
}
