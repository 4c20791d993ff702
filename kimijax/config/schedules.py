"""Learning-rate schedules, as a factor on the peak learning rate.

They are evaluated on the host, so runs that differ in schedule share one compiled step.
"""

import abc
import math

from pydantic import Field, NonNegativeInt

from kimijax.config.base import Component


class ScheduleConfig(Component):
    """A linear warm-up, then a decay towards `floor` times the peak."""

    warmup_steps: NonNegativeInt = 100
    floor: float = Field(0.0, ge=0, le=1)

    def factor(self, step: int, steps: int) -> float:
        """Return the factor that follows `step` finished updates, in a run of `steps`."""
        warm = min((step + 1) / max(self.warmup_steps, 1), 1)
        return warm * (self.floor + (1 - self.floor) * self.remaining(step, steps))

    @abc.abstractmethod
    def remaining(self, step: int, steps: int) -> float:
        """Return a share that falls from 1 to 0 over the run."""

    @property
    def cools_down(self) -> bool:
        """Whether the run ends at a low learning rate, as a loss in a scaling law must."""
        return self.floor <= 0.2


class CosineConfig(ScheduleConfig):
    kind: str = "cosine"
    floor: float = Field(0.1, ge=0, le=1)

    def remaining(self, step: int, steps: int) -> float:
        progress = max(step - self.warmup_steps, 0) / max(steps - self.warmup_steps, 1)
        return (1 + math.cos(math.pi * progress)) / 2


class WSDConfig(ScheduleConfig):
    """Warmup-stable-decay, with a 1 - sqrt cooldown (arXiv 2405.18392) over a share of the run."""

    kind: str = "wsd"
    cooldown: float = Field(0.2, ge=0, le=1)

    def cooldown_start(self, steps: int) -> int:
        """Up to this step, a longer run with the same warm-up is this very run."""
        return steps - round(self.cooldown * steps)

    def remaining(self, step: int, steps: int) -> float:
        start = self.cooldown_start(steps)
        return 1 - math.sqrt(max(step - start, 0) / max(steps - start, 1))

    @property
    def cools_down(self) -> bool:
        return self.cooldown > 0 and super().cools_down
