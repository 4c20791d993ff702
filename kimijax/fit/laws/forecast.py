"""The forecast of a new run, and conversions between its FLOPs, parameters and tokens."""

import itertools
import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from kimijax.errors import UserError
from kimijax.fit.intervals import Vector
from kimijax.fit.observations import Result, is_positive

"""The change that a law promises beyond its runs is right to within this share, 95% of the time.

It is set on the Chinchilla runs; see experiments/predictions.
"""

_SMALLEST, _LARGEST = 1e-20, 1e35
_OTHER_RATIO = 30


@dataclass(frozen=True)
class Forecast:
    """The loss of one new run with its 95% interval, and what is known of that run's size."""

    loss: float
    low: float
    high: float
    flops: float
    params: float | None
    tokens: float | None


def check_variables(flops: float | None, params: float | None, tokens: float | None) -> None:
    for name, value in {"flops": flops, "params": params, "tokens": tokens}.items():
        if value is not None and not (isinstance(value, Real) and _SMALLEST <= value <= _LARGEST):
            raise UserError(
                f"Cannot predict at {name}={value!r}. Give a positive number, from "
                f"{_SMALLEST:g} to {_LARGEST:g}."
            )
    if flops is None and (params is None or tokens is None):
        raise UserError("A prediction needs flops, or both params and tokens. Give them.")


class Sizes:
    """The logs of the runs' FLOPs, and of their params and tokens if every run has both.

    FLOPs per parameter and token vary with size, so each conversion follows the nearest run.
    """

    def __init__(self, runs: list[Result]) -> None:
        self.flops = np.log([float(run.flops) for run in runs])
        shapes = [(run.params, run.tokens) for run in runs]
        known = all(map(is_positive, itertools.chain(*shapes)))
        self.shapes = np.log(np.array(shapes, dtype=float)) if known else None

    def to_flops(self, product: float) -> float:
        """Return the FLOPs of a run whose params times tokens is `product`."""
        return _convert(product, self._products(), self.flops)

    def to_product(self, flops: float) -> float:
        return _convert(flops, self.flops, self._products())

    def check_ratio(self, ratio: float) -> None:
        """Refuse a ratio of tokens to params far from the runs', where a law in FLOPs fails."""
        assert self.shapes is not None
        seen = np.exp(self.shapes[:, 1] - self.shapes[:, 0])
        if not seen.min() / _OTHER_RATIO <= ratio <= seen.max() * _OTHER_RATIO:
            raise UserError(
                f"That run has {ratio:.3g} tokens per parameter, and this law's runs have "
                f"{seen.min():.3g} to {seen.max():.3g}. Predict from flops alone, or fit a law in "
                "params and tokens to several token budgets."
            )

    def _products(self) -> Vector:
        if self.shapes is None:
            raise UserError(
                "This law is in FLOPs, and its runs do not say what params and tokens cost. "
                "Give flops alone, or add params and tokens to the table."
            )
        return self.shapes.sum(axis=1)


def _convert(value: float, logs: Vector, others: Vector) -> float:
    nearest = np.abs(logs - math.log(value)).argmin()
    return value * math.exp(others[nearest] - logs[nearest])
