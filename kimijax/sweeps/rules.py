"""The hyperparameters that a study can tune, each with a power law that scales it up the ladder."""

import math
from typing import ClassVar, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat

from kimijax.config.base import Config, Raw


class Provenance(Config):
    """The uncertainty of the search behind a rule. It is pasted with the rule, and so is kept.

    Attributes:
        fitted: the share of the exponent that the search decided. The rest is assumed.
        spread, exponent_spread: the root-mean-square errors of the log value and the exponent.
        curvature: the share of the loss that a squared error in the log value costs.
        on_edge: whether a best value lay at an end of the search.
    """

    fitted: float = Field(ge=0, le=1)
    spread: NonNegativeFloat
    exponent_spread: NonNegativeFloat
    curvature: NonNegativeFloat
    on_edge: bool = False


class Rule(Config):
    """A rule gives a setting's value at `params` active parameters, and a power law from there.

    Attributes:
        key: the setting in a run's config. Its last part names the field that holds the value.
        section: its name in a study, and under `tuning`.
        assumed, limits: the exponent that a fit starts from, and the range that it keeps to.
    """

    key: ClassVar[str]
    section: ClassVar[str]
    noun: ClassVar[str]
    assumed: ClassVar[float]
    limits: ClassVar[tuple[float, float]]

    params: PositiveFloat = 1.0
    exponent: float = Field(0.0, ge=-2, le=2)
    search: Provenance | None = None

    @pydantic.model_validator(mode="after")
    def _check_reference(self) -> Self:
        if self.exponent and self.params == 1.0:
            raise ValueError("an exponent needs `params`, the size where the value holds. Add it.")
        return self

    @classmethod
    def field(cls) -> str:
        return cls.key.rpartition(".")[2]

    @staticmethod
    def rounded(value: float) -> float:
        """Round to three digits, so that a value names the same run on every machine."""
        return float(f"{value:.3g}")

    @property
    def value(self) -> float:
        return getattr(self, self.field())

    def at(self, params: float) -> float:
        return self.rounded(self.value * (params / self.params) ** self.exponent)

    def regret(self, params: float, used: float) -> float:
        """Return the expected share of the loss that the best value would save over `used`."""
        if not (search := self.search):
            return 0.0
        distance = math.log(params / self.params)
        errors = search.spread, search.exponent_spread * distance, math.log(used / self.at(params))
        return search.curvature * math.hypot(*errors) ** 2

    def to_raw(self) -> Raw:
        return {self.field(): self.value} | self.model_dump(mode="json", exclude_none=True)

    def origin(self) -> str:
        """Say where the rule comes from."""
        if not self.search:
            return f"its {self.noun} was given, with no search behind it"
        share = round(100 * self.search.fitted)
        how = f"{share}% fitted and {100 - share}% assumed" if share else "assumed, not fitted"
        edge = ", and ended on the edge of its range" if self.search.on_edge else ""
        exponent = f"the exponent of size, {self.exponent:g}, is {how}"
        return f"its {self.noun} was searched{edge}; {exponent}"


class LearningRateRule(Rule):
    """The learning rate never rises with size, since one that is too high can lose the run."""

    key = "optimizer.lr"
    section = "rates"
    noun = "learning rate"
    assumed = -0.25
    limits = (-1.0, 0.0)

    lr: PositiveFloat


class BatchRule(Rule):
    key = "train.batch_size"
    section = "batch_sizes"
    noun = "batch size"
    assumed = 0.5
    limits = (0.0, 1.0)

    batch_size: PositiveFloat

    @staticmethod
    def rounded(value: float) -> float:
        return max(round(value), 1)


class DecayRule(Rule):
    key = "optimizer.weight_decay"
    section = "weight_decays"
    noun = "weight decay"
    assumed = 0.0
    limits = (-1.0, 1.0)

    weight_decay: PositiveFloat


Setting = type[Rule]
SETTINGS: tuple[Setting, ...] = (LearningRateRule, BatchRule, DecayRule)
"""The settings are searched in this order."""
