"""The `rl` section of a run or a stage."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, SerializeAsAny

from kimijax.config.base import Config
from kimijax.rl.advantages import Shaping, Toggle
from kimijax.rl.losses import PolicyLoss, TokenClip
from kimijax.rollouts import Environment


def _listed(raw: Any) -> Any:
    return raw if isinstance(raw, list | tuple) else [raw] if raw else []


def _switched_on(raw: Any) -> Any:
    """Drop the inherited environments that are set to `false`."""
    return {k: v for k, v in raw.items() if v is not False} if isinstance(raw, Mapping) else raw


class Ptx(Config):
    """The PTX loss against forgetting: `rows` sequences from `data` add their cross-entropy."""

    rows: PositiveInt
    weight: PositiveFloat = 0.1


class Curriculum(Config):
    """Kimi k1.5's curriculum: from iteration `after`, keep only tasks with a low success rate."""

    after: int = Field(ge=0)
    below: float = Field(0.5, gt=0, le=1)


class RlConfig(Config):
    environments: Annotated[
        dict[str, SerializeAsAny[Environment]],
        Field(min_length=1),
        pydantic.BeforeValidator(_switched_on),
    ]
    group: int = Field(8, ge=2)  # episodes of each task, which are one another's baseline
    updates: PositiveInt = 1  # steps of an iteration, whose episodes are all sampled first
    loss: SerializeAsAny[PolicyLoss] = TokenClip()
    shaping: Annotated[tuple[SerializeAsAny[Shaping], ...], pydantic.BeforeValidator(_listed)] = ()
    temperature: PositiveFloat = 1.0
    final_temperature: PositiveFloat | None = None
    pause_after: PositiveInt | None = None  # partial rollouts: the most new tokens in a round
    prioritised: bool = False
    curriculum: Curriculum | None = None
    correct_above: float = 0.5  # a higher reward counts as a success
    survey: PositiveInt = 1024  # the most tasks to play first, for Toggle and the curriculum
    ptx: Ptx | None = None
    eval_tasks: PositiveInt = 256
    eval_temperature: NonNegativeFloat = 1.0
    slots: PositiveInt = 32
    concurrency: PositiveInt = 1024

    @pydantic.model_validator(mode="after")
    def _check_shaping_and_shares(self) -> Self:
        if sum(isinstance(shaping, Toggle) for shaping in self.shaping) > 1:
            raise ValueError("a task has one budget, so shaping takes one toggle. Remove the rest.")
        if not any(environment.share for environment in self.environments.values()):
            raise ValueError("every environment has a share of 0. Give one a share above 0.")
        return self

    @property
    def toggle(self) -> Toggle | None:
        return next((shaping for shaping in self.shaping if isinstance(shaping, Toggle)), None)

    def episodes(self, batch_size: int) -> int:
        """Return how many episodes one step trains on."""
        return batch_size - (self.ptx.rows if self.ptx else 0)

    def batch_fault(self, batch_size: int) -> str | None:
        if self.episodes(batch_size) > 0 and not self.episodes(batch_size) % self.group:
            return None
        more = f", plus the {self.ptx.rows} of rl.ptx.rows" if self.ptx else ""
        return f"is {batch_size}. Make it a multiple of rl.group ({self.group}){more}."

    def temperature_at(self, progress: float) -> float:
        """Interpolate linearly from the first iteration, at 0, to the last, at 1."""
        final = self.final_temperature or self.temperature
        return self.temperature + progress * (final - self.temperature)
