"""The optimizers that a run can choose."""

import abc
from typing import Annotated, Any, ClassVar

import optax
from jax.typing import DTypeLike
from pydantic import Field, NonNegativeFloat, PositiveFloat, SerializeAsAny

from kimijax.config import Component
from kimijax.optim import recipes
from kimijax.optim.qk_clip import qk_clip
from kimijax.optim.roles import Roles
from kimijax.optim.schedules import ScheduleConfig, WSDConfig

Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Component):
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.1
    schedule: SerializeAsAny[ScheduleConfig] = WSDConfig()

    @abc.abstractmethod
    def build(self, lr: Any, roles: Roles, dtype: DTypeLike) -> optax.GradientTransformation:
        """The transformation for one step at rate `lr`. `dtype` is the model's compute dtype."""


class AdamWConfig(OptimizerConfig):
    kind: str = "adamw"
    b1: Decay = 0.9
    b2: Decay = 0.95
    eps: PositiveFloat = 1e-8

    def build(self, lr: Any, roles: Roles, dtype: DTypeLike) -> optax.GradientTransformation:
        adam = optax.scale_by_adam(self.b1, self.b2, self.eps)
        return recipes.descend(adam, lr, roles, self.weight_decay)


class MuonConfig(AdamWConfig):
    kind: str = "muon"
    momentum: Decay = 0.95

    per_head: ClassVar[bool] = False

    def build(self, lr: Any, roles: Roles, dtype: DTypeLike) -> optax.GradientTransformation:
        options = self.model_dump(include={"weight_decay", "momentum", "b1", "b2", "eps"})
        return recipes.muon(lr, roles, dtype=dtype, per_head=self.per_head, **options)


class MuonClipConfig(MuonConfig):
    kind: str = "muon_clip"
    threshold: PositiveFloat = 100.0

    def build(self, lr: Any, roles: Roles, dtype: DTypeLike) -> optax.GradientTransformation:
        return optax.chain(super().build(lr, roles, dtype), qk_clip(roles, self.threshold))


class PerHeadMuonConfig(MuonConfig):
    kind: str = "per_head_muon"

    per_head: ClassVar[bool] = True


class PerHeadMuonClipConfig(PerHeadMuonConfig, MuonClipConfig):
    """Kimi K3's optimizer."""

    kind: str = "per_head_muon_clip"
