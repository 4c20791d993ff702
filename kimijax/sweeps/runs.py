"""The runs that a design calls for, given the runs that have ended so far."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kimijax.config import digest
from kimijax.optim.schedules import ScheduleConfig, WSDConfig
from kimijax.sweeps.design import Cell, Design
from kimijax.sweeps.study import RateRule
from kimijax.sweeps.tuning import Curve, fit_rule, search
from kimijax.train import RunConfig, RunFolder, RunRecord

Purpose = Literal["tuning", "ladder", "held_out"]
Status = Literal["waiting", "finished", "diverged", "failed"]


@dataclass(frozen=True)
class Run:
    """One place in the study. Places whose configs coincide share a name, and so a folder."""

    cell: Cell
    seed: int
    budget: str
    purpose: Purpose
    lr: float | None
    """None until the search has chosen one."""

    @property
    def steps(self) -> int:
        return self.cell.steps[self.budget]

    @property
    def tokens(self) -> int:
        return self.steps * self.cell.tokens_per_step

    @property
    def flops(self) -> float:
        return self.steps * self.cell.flops_per_step

    @property
    def label(self) -> str:
        budget = f", {self.budget}" if len(self.cell.steps) > 1 else ""
        rate = f", lr {self.lr:g}" if self.purpose == "tuning" else ""
        return f"{self.cell.arm.name} at {self.cell.rung}, seed {self.seed}{budget}{rate}"

    @functools.cached_property
    def config(self) -> RunConfig:
        """Without plugins and fork, which are paths into the study's folder."""
        keep = {*self.cell.config.train.keep_steps, self.branch_step} - {0}
        changes = {
            "seed": self.seed,
            "plugins": [],
            "optimizer.lr": self.lr,
            "train.steps": self.steps,
            "train.keep_steps": sorted(keep),
        }
        return self.cell.config.override(changes)

    @functools.cached_property
    def name(self) -> str | None:
        """A hash of all that decides the result, after a few words that come from the same."""
        if self.lr is None:
            return None
        model = self.cell.config.model
        contents = {"data": self.cell.corpus.fingerprint, "plugins": self.cell.plugin_code}
        identity = digest(self.config.identity() | contents)
        return f"{model.width}x{model.layers}-seed{self.seed}-{identity}"

    @property
    def trunk(self) -> str | None:
        """Names the constant-rate run whose cooldowns the budgets of this seed are."""
        if len(self.cell.steps) == 1 or not isinstance(self._schedule, WSDConfig):
            return None
        return f"{self.cell.arm.name}/{self.cell.rung}/{self.seed}"

    @property
    def branch_step(self) -> int:
        """Where this run leaves its trunk; 0 if it has none."""
        if self.trunk and isinstance(self._schedule, WSDConfig):
            return self._schedule.cooldown_start(self.steps)
        return 0

    @property
    def _schedule(self) -> ScheduleConfig:
        return self.cell.config.optimizer.schedule

    @functools.cached_property
    def parent(self) -> "Run | None":
        """The next shorter budget. This run carries the trunk on from where that one left it."""
        shorter = [budget for budget, steps in self.cell.steps.items() if steps < self.steps]
        if self.purpose == "tuning" or not shorter:
            return None
        budget = max(shorter, key=self.cell.steps.__getitem__)
        parent = Run(self.cell, self.seed, budget, self.purpose, self.lr)
        return parent if parent.branch_step else None

    @property
    def own_steps(self) -> int:
        """The steps that it does not inherit."""
        return self.steps - (self.parent.branch_step if self.parent else 0)


@dataclass(frozen=True)
class Search:
    """One arm's learning-rate search, by rung."""

    curves: dict[str, Curve]

    @property
    def complete(self) -> bool:
        return all(curve.complete for curve in self.curves.values())

    @functools.cached_property
    def rule(self) -> RateRule | None:
        return fit_rule(list(self.curves.values())) if self.complete else None

    def rate(self, cell: Cell) -> float | None:
        """The best rate tried at a rung, whose run is then reused; elsewhere the rule's."""
        curve = self.curves.get(cell.rung)
        if curve and curve.complete and curve.best:
            return curve.best
        return self.rule.at(cell.params) if self.rule else None


class Ledger:
    """Which runs a study needs and how far each has come. Its only memory is the run folders."""

    def __init__(self, design: Design, folder: Path) -> None:
        self.design = design
        self.folder = folder
        self.failures: dict[str | None, str] = {}
        """Why runs ended in an error. They are tried again the next time the study is run."""
        self.runs: list[Run] = []
        self.searches: dict[str, Search] = {}
        self._records: dict[str | None, RunRecord | None] = {None: None}
        self._run = functools.cache(Run)
        self.refresh()

    def refresh(self) -> None:
        """Look again at the runs that had not ended, and draw the consequences."""
        self._records = {
            name: record
            for name, record in self._records.items()
            if name is None or record is not None
        }
        self.runs = []
        if self.design.tuned_rungs:
            self.searches = {arm.name: self._search(arm.name) for arm in self.design.arms}
        for cell in self.design.cells.values():
            purpose: Purpose = "held_out" if cell.rung == self.design.held_out else "ladder"
            rate = self._rate(cell)
            for seed in cell.seeds:
                self.runs += [self._run(cell, seed, name, purpose, rate) for name in cell.steps]

    def _search(self, arm: str) -> Search:
        assert self.design.study.tuning is not None
        curves = {}
        for rung in self.design.tuned_rungs:
            cell = self.design.cells[arm, rung]
            loss_at = functools.partial(self._trial, cell)
            curves[rung] = search(self.design.study.tuning, cell.params, loss_at)
        return Search(curves)

    def _trial(self, cell: Cell, rate: float) -> float | None:
        run = self._run(cell, cell.seeds[0], cell.first_budget, "tuning", rate)
        self.runs.append(run)
        if (loss := self.loss(run)) is not None:
            return loss
        return {"diverged": math.inf, "failed": math.nan}.get(self.status(run))

    def _rate(self, cell: Cell) -> float | None:
        if self.searches:
            return self.searches[cell.arm.name].rate(cell)
        return cell.arm.rule.at(cell.params) if cell.arm.rule else cell.config.optimizer.lr

    @property
    def endpoints(self) -> list[Run]:
        """The runs that the verdict rests on."""
        return [run for run in self.runs if run.purpose != "tuning"]

    def path(self, run: Run) -> Path:
        return self.folder / "runs" / str(run.name)

    def record(self, run: Run) -> RunRecord | None:
        """The record of a run that has finished or diverged."""
        if run.name not in self._records:
            record = RunFolder(self.path(run)).record()
            self._records[run.name] = record if record and record.status != "running" else None
        return self._records[run.name]

    def status(self, run: Run) -> Status:
        if record := self.record(run):
            return "finished" if record.status == "finished" else "diverged"
        return "failed" if run.name in self.failures else "waiting"

    def loss(self, run: Run) -> float | None:
        record = self.record(run)
        return record.loss if record and record.status == "finished" else None

    def distinct(self) -> list[Run]:
        """One run for each folder that the study will fill."""
        runs: dict[object, Run] = {}
        for run in self.runs:
            reuses_a_trial = run.cell.rung in self.design.tuned_rungs and (
                run.seed,
                run.budget,
            ) == (run.cell.seeds[0], run.cell.first_budget)
            if run.name or not reuses_a_trial:
                runs.setdefault(run.name or run, run)
        return list(runs.values())
