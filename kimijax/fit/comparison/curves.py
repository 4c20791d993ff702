"""The two forms of the curve that all arms share, as loss against centred log compute.

The last parameter of each is its exponent. `prior` holds the mean and the precision of each
parameter's prior, where a precision of 0 is no prior.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from kimijax.fit.intervals import Vector


class Values(NamedTuple):
    loss: Vector
    by_compute: Vector
    by_parameter: Float[np.ndarray, "n parameters"]


class FreeFloor:
    """The curve E + A C^-a, parametrised by its height, slope and exponent at the centre.

    Unlike E and A, these stay finite when the curve is straight or bends the other way, as a short
    ladder's may. A wide prior on the exponent keeps a noisy ladder from bending it wildly.
    """

    prior = (0.0, 0.0, 0.1), (0.0, 0.0, 0.25**-2)

    def start(self, loss: float, slope: float) -> list[float]:
        """Return the parameters that give this loss and downward slope at the centre."""
        return [loss, slope, 0.1]

    def at(self, parameters: Vector, compute: Vector) -> Values:
        height, slope, exponent = parameters
        decay = np.clip(-exponent * compute, -100, 100)
        fall = compute * scipy.special.exprel(decay)
        fall_by_exponent = -(compute**2) * scipy.special.hyp1f1(2, 3, decay) / 2
        by_parameter = np.stack([np.ones_like(fall), -fall, -slope * fall_by_exponent], axis=1)
        return Values(height - slope * fall, -slope * np.exp(decay), by_parameter)

    def floor(self, parameters: Vector) -> float | None:
        height, slope, exponent = parameters
        return float(height - slope / exponent) if exponent * height >= slope > 0 else None


@dataclass(frozen=True)
class PinnedFloor:
    """The curve E + A C^-a with E given, parametrised by its log height and its exponent."""

    value: float
    prior = (0.0, 0.0), (0.0, 0.0)

    def start(self, loss: float, slope: float) -> list[float]:
        return [np.log(loss - self.value), slope / (loss - self.value)]

    def at(self, parameters: Vector, compute: Vector) -> Values:
        log_height, exponent = parameters
        excess = np.exp(np.clip(log_height - exponent * compute, -100, 100))
        by_parameter = np.stack([excess, -compute * excess], axis=1)
        return Values(self.value + excess, -exponent * excess, by_parameter)

    def floor(self, parameters: Vector) -> float | None:
        return self.value


Curve = FreeFloor | PinnedFloor
