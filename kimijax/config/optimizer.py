"""The optimizers and learning-rate schedules that a run can choose."""

import abc
import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, SerializeAsAny

from kimijax.config.base import Component, added


class ScheduleConfig(Component):
    """A linear warm-up, then a decay towards `floor` times the peak learning rate.

    It is evaluated on the host, so runs that differ in schedule share one compiled step.
    """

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


if TYPE_CHECKING:
    from optax import GradientTransformation

    from kimijax.params import Role

Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Component):
    """The base of every optimizer's config.

    Attributes:
        embedding_lr_factor, head_lr_factor: these weights' learning rates, as multiples of `lr`.
            A tied embedding takes the first.
    """

    lr: PositiveFloat = 1e-3
    embedding_lr_factor: PositiveFloat = added(1.0)
    head_lr_factor: PositiveFloat = added(1.0)
    weight_decay: NonNegativeFloat = 0.1
    schedule: SerializeAsAny[ScheduleConfig] = WSDConfig()

    @abc.abstractmethod
    def build(self, lr: Any, roles: Any, dtype: Any) -> "GradientTransformation":
        """Return one step's transformation. `dtype` is the model's compute dtype."""

    def lr_factor(self, role: "Role", shape: tuple[int, ...]) -> float:
        """Return one weight's learning rate, as a multiple of `lr`."""
        chosen = {"embedding": self.embedding_lr_factor, "head": self.head_lr_factor}
        return chosen.get(role.kind, 1.0) * self.mup_factor(role, shape)

    def mup_factor(self, role: "Role", shape: tuple[int, ...]) -> float:
        """muP's rule for an update whose entries have a fixed size, as Adam's do."""
        return 1 / role.growth.fan_in


class AdamWConfig(OptimizerConfig):
    kind: str = "adamw"
    b1: Decay = 0.9
    b2: Decay = 0.95
    eps: PositiveFloat = 1e-8

    def build(self, lr: Any, roles: Any, dtype: Any) -> "GradientTransformation":
        from kimijax.optim.optimizers import adamw

        return adamw(lr, roles, self.weight_decay, self.b1, self.b2, self.eps)


class MuonConfig(AdamWConfig):
    kind: str = "muon"
    momentum: Decay = 0.95

    per_head: ClassVar[bool] = False

    def build(self, lr: Any, roles: Any, dtype: Any) -> "GradientTransformation":
        from kimijax.optim import muon

        options = self.model_dump(include={"weight_decay", "momentum", "b1", "b2", "eps"})
        return muon(lr, roles, dtype=dtype, per_head=self.per_head, **options)

    def mup_factor(self, role: "Role", shape: tuple[int, ...]) -> float:
        """An update's spectral norm grows as sqrt(max(rows, cols)), and muP wants sqrt(cols/rows).

        Where each head is orthogonalised alone, that holds for one head, whose size is fixed.
        """
        if role.kind != "matrix":
            return super().mup_factor(role, shape)
        rows, cols = shape[-2:]
        more_rows, more_cols = role.growth.fan_in, role.growth.fan_out
        if self.per_head and role.per_head:
            cols, more_cols = max(role.per_head), 1
        grown = max(rows, cols) / max(rows / more_rows, cols / more_cols)
        return math.sqrt(more_cols / more_rows / grown)


class MuonClipConfig(MuonConfig):
    kind: str = "muon_clip"
    threshold: PositiveFloat = 100.0

    def build(self, lr: Any, roles: Any, dtype: Any) -> "GradientTransformation":
        import optax

        from kimijax.optim import qk_clip

        return optax.chain(super().build(lr, roles, dtype), qk_clip(roles, self.threshold))


class PerHeadMuonConfig(MuonConfig):
    kind: str = "per_head_muon"

    per_head: ClassVar[bool] = True


class PerHeadMuonClipConfig(MuonClipConfig):
    """Kimi K3's optimizer."""

    kind: str = "per_head_muon_clip"
    per_head: ClassVar[bool] = True
