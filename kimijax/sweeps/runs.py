"""One run of a study: its config, its name, and the checkpoint that it can branch from."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

from kimijax.config.base import Raw, digest
from kimijax.config.optimizer import WSDConfig
from kimijax.errors import DamagedError
from kimijax.launch import trainer
from kimijax.results.schema import Purpose
from kimijax.runs.config import RunConfig
from kimijax.runs.corpora import epochs
from kimijax.runs.inputs import Inputs, agree, read_inputs, resolved
from kimijax.runs.stages import history
from kimijax.sweeps.grid import GridPoint, with_seed
from kimijax.sweeps.rules import Setting


@dataclass(frozen=True)
class Run:
    """A run of a study. Runs whose configs coincide share a name, and so a folder.

    Attributes:
        lr: the peak learning rate, or None until the search has chosen its settings.
        searches: the setting that a tuning run tries a value of.
        leader: the run that trains the first stage that they have in common.
    """

    point: GridPoint
    seed: int
    budget: str
    purpose: Purpose
    lr: float | None
    searches: Setting | None = None
    leader: "Run | None" = field(default=None, compare=False)

    @property
    def stage_steps(self) -> list[int]:
        return self.point.stage_steps[self.budget]

    @property
    def steps(self) -> int:
        return self.point.steps[self.budget]

    @property
    def tokens(self) -> int:
        return sum(self.point.tokens(self.stage_steps))

    @property
    def flops(self) -> float:
        return self.point.flops(self.stage_steps)

    @property
    def drawn(self) -> list[int]:
        """The tokens that each stage takes from its corpus."""
        stages = zip(self.stage_steps, self.point.stages, strict=True)
        return [n * s.data_rows // s.steps * s.config.train.seq_len for n, s in stages]

    @property
    def epochs(self) -> float:
        return epochs(self.point.corpora, self.drawn)

    @property
    def label(self) -> str:
        budget = f", {self.budget}" if len(self.point.steps) > 1 else ""
        tried = f", {s.field()} {self.settings[s.field()]:g}" if (s := self.searches) else ""
        return f"{self.point.arm.name} at {self.point.rung}, seed {self.seed}{budget}{tried}"

    @property
    def settings(self) -> dict[str, Any]:
        """The values of the settings that can be tuned."""
        config = self.point.config
        batch_size, weight_decay = config.train.batch_size, config.optimizer.weight_decay
        return {"lr": self.lr, "batch_size": batch_size, "weight_decay": weight_decay}

    @functools.cached_property
    def config(self) -> RunConfig:
        """Its config without plugins and fork, which are paths into the study's folder."""
        keep = {*self.point.config.train.keep_steps, self.branch_step} - {0}
        changes: Raw = {"seed": self.seed, "plugins": [], "optimizer.lr": self.lr}
        changes |= {"train.keep_steps": sorted(keep), **self.point.step_overrides(self.stage_steps)}
        return with_seed(self.point.config, self.seed).override(changes)

    @functools.cached_property
    def name(self) -> str | None:
        """Its size and seed, followed by a hash of all that decides its result."""
        if self.lr is None:
            return None
        model, texts = self.point.config.model, [plugin.text for plugin in self.point.plugins]
        prefix = f"{model.width}x{model.layers}-seed{self.seed}"
        settings = self.config.identity() | {"data": self.point.fingerprint}
        by_names = f"{prefix}-{digest(settings | {'plugins': texts})}"
        if not self.inputs or self._has_legacy_name(by_names):
            return by_names
        return f"{prefix}-{digest(resolved(settings, self.inputs) | {'plugins': self._code})}"

    def _has_legacy_name(self, name: str) -> bool:
        """Return whether the first release began this run, naming it by its paths alone."""
        if not (runs := self.point.runs_folder) or not trainer.config_file(runs / name).exists():
            return False
        with contextlib.suppress(DamagedError):  # The study reports it.
            return agree(read_inputs(runs / name), self.inputs)
        return True

    @property
    def inputs(self) -> Inputs:
        return self.point.inputs[self.seed]

    @property
    def _code(self) -> list[str]:
        return [plugin.digest for plugin in self.point.plugins]

    @functools.cached_property
    def first_stage_digest(self) -> str | None:
        """A hash of all that decides its first stage, if others follow."""
        if self.lr is None or len(self.stage_steps) == 1:
            return None
        data = [corpus.fingerprint for corpus in self.point.corpora]
        return digest([history(self.config, data, self.inputs, self.branch_step), self._code])

    @property
    def trunk(self) -> str | None:
        """The name of the constant-learning-rate run from which this seed's budgets cool down."""
        config = self.point.config
        branches = len(self.point.steps) > 1 and not config.stages and not config.rl
        if (vision := config.data.vision) and vision.is_scheduled:
            return None
        if not branches or not isinstance(config.optimizer.schedule, WSDConfig):
            return None
        return f"{self.point.arm.name}/{self.point.rung}/{self.seed}"

    @property
    def branch_step(self) -> int:
        """The step at which it leaves its trunk or its first stage, or 0 if it has neither."""
        if len(self.stage_steps) > 1:
            return self.stage_steps[0]
        if self.trunk and isinstance(schedule := self.point.config.optimizer.schedule, WSDConfig):
            return schedule.cooldown_start(self.steps)
        return 0

    @functools.cached_property
    def parent(self) -> "Run | None":
        """Its leader, or else the next shorter budget, whose trunk this run carries on."""
        if self.point.config.stages:
            return self.leader
        shorter = [budget for budget, steps in self.point.steps.items() if steps < self.steps]
        if self.purpose == "tuning" or not shorter:
            return None
        budget = max(shorter, key=self.point.steps.__getitem__)
        parent = Run(self.point, self.seed, budget, self.purpose, self.lr)
        return parent if parent.branch_step else None

    @property
    def own_steps(self) -> int:
        """The steps that it does not inherit."""
        return self.steps - (self.parent.branch_step if self.parent else 0)

    @property
    def own_flops(self) -> float:
        return self.flops - (self.steps - self.own_steps) * self.point.step_costs[0]
