"""The runs that a design calls for, given the runs that have ended so far."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from kimijax.config.base import digest
from kimijax.config.schedules import ScheduleConfig, WSDConfig
from kimijax.errors import DamagedError, UserError
from kimijax.evaluate.sets import columns
from kimijax.fit.scores import BEFORE
from kimijax.launch import trainer
from kimijax.runs.config import RunConfig
from kimijax.runs.corpora import epochs
from kimijax.runs.folder import RunFolder, RunRecord
from kimijax.runs.inputs import Inputs, agree, read_inputs, resolved, weights_among
from kimijax.runs.stages import history
from kimijax.sweeps.arms import Arm
from kimijax.sweeps.grid import Cell, Design, with_seed
from kimijax.sweeps.metrics import metrics_of
from kimijax.sweeps.rules import BatchRule, RateRule, Rule, Setting
from kimijax.sweeps.tuning import Point, Search, search_in_turn

Purpose = Literal["tuning", "ladder", "held_out"]
Status = Literal["waiting", "finished", "diverged", "failed"]

_T = TypeVar("_T")
_BUDGET_SPREAD = 0.15
"""The doubt about the exponent by which an arm's best settings move with the length of a run."""


@dataclass(frozen=True)
class Run:
    """One place in the study. Places whose configs coincide share a name, and so a folder."""

    cell: Cell
    seed: int
    budget: str
    purpose: Purpose
    lr: float | None
    """None until the search has chosen one, and its other settings."""
    searches: Setting | None = None
    """The setting that a tuning run tries a value of."""
    leader: "Run | None" = field(default=None, compare=False)
    """The run that trains their common first stage."""

    @property
    def stage_steps(self) -> list[int]:
        return self.cell.stage_steps[self.budget]

    @property
    def steps(self) -> int:
        return self.cell.steps[self.budget]

    @property
    def tokens(self) -> int:
        return sum(self.cell.tokens(self.stage_steps))

    @property
    def flops(self) -> float:
        return self.cell.flops(self.stage_steps)

    @property
    def drawn(self) -> list[int]:
        """The tokens that each stage takes from its corpus."""
        stages = zip(self.stage_steps, self.cell.stages, strict=True)
        return [n * s.data_rows // s.steps * s.config.train.seq_len for n, s in stages]

    @property
    def epochs(self) -> float:
        return epochs(self.cell.corpora, self.drawn)

    @property
    def label(self) -> str:
        budget = f", {self.budget}" if len(self.cell.steps) > 1 else ""
        tried = f", {s.field()} {self.settings[s.field()]:g}" if (s := self.searches) else ""
        return f"{self.cell.arm.name} at {self.cell.rung}, seed {self.seed}{budget}{tried}"

    @property
    def settings(self) -> dict[str, Any]:
        """Those that can be tuned."""
        config = self.cell.config
        batch_size, weight_decay = config.train.batch_size, config.optimizer.weight_decay
        return {"lr": self.lr, "batch_size": batch_size, "weight_decay": weight_decay}

    @functools.cached_property
    def config(self) -> RunConfig:
        """Without plugins and fork, which are paths into the study's folder."""
        keep = {*self.cell.config.train.keep_steps, self.branch_step} - {0}
        changes = {
            "seed": self.seed,
            "plugins": [],
            "optimizer.lr": self.lr,
            "train.keep_steps": sorted(keep),
        }
        config = with_seed(self.cell.config, self.seed)
        return config.override(changes | self.cell.lasting(self.stage_steps))

    @functools.cached_property
    def name(self) -> str | None:
        """A hash of all that decides the result, after a few words that come from the same."""
        if self.lr is None:
            return None
        model, texts = self.cell.config.model, [plugin.text for plugin in self.cell.plugins]
        words = f"{model.width}x{model.layers}-seed{self.seed}"
        settings = self.config.identity() | {"data": self.cell.fingerprint}
        by_names = f"{words}-{digest(settings | {'plugins': texts})}"
        if not self.inputs or self._began_as(by_names):
            return by_names
        return f"{words}-{digest(resolved(settings, self.inputs) | {'plugins': self._code})}"

    def _began_as(self, name: str) -> bool:
        """The first release named a run by its paths, and by its plugins without their modules."""
        if not self.cell.home or not trainer.config_file(self.cell.home / name).exists():
            return False
        with contextlib.suppress(DamagedError):  # The ledger reports it.
            return agree(read_inputs(self.cell.home / name), self.inputs)
        return True

    @property
    def inputs(self) -> Inputs:
        return self.cell.inputs[self.seed]

    @property
    def _code(self) -> list[str]:
        return [plugin.digest for plugin in self.cell.plugins]

    @functools.cached_property
    def opening(self) -> str | None:
        """A hash of all that decides its first stage, if others follow."""
        if self.lr is None or len(self.stage_steps) == 1:
            return None
        data = [corpus.fingerprint for corpus in self.cell.corpora]
        return digest([history(self.config, data, self.inputs, self.branch_step), self._code])

    @property
    def trunk(self) -> str | None:
        """Names the constant-rate run whose cooldowns the budgets of this seed are."""
        config = self.cell.config
        branches = len(self.cell.steps) > 1 and not config.stages and not config.rl
        if (vision := config.data.vision) and vision.is_scheduled:
            return None
        if not branches or not isinstance(self._schedule, WSDConfig):
            return None
        return f"{self.cell.arm.name}/{self.cell.rung}/{self.seed}"

    @property
    def branch_step(self) -> int:
        """Where this run leaves its trunk or its first stage; 0 if it has neither."""
        if len(self.stage_steps) > 1:
            return self.stage_steps[0]
        if self.trunk and isinstance(self._schedule, WSDConfig):
            return self._schedule.cooldown_start(self.steps)
        return 0

    @property
    def _schedule(self) -> ScheduleConfig:
        return self.cell.config.optimizer.schedule

    @functools.cached_property
    def parent(self) -> "Run | None":
        """Its leader, or else the next shorter budget, whose trunk this run carries on."""
        if self.cell.config.stages:
            return self.leader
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

    @property
    def own_flops(self) -> float:
        return self.flops - (self.steps - self.own_steps) * self.cell.step_costs[0]


class Ledger:
    """Which runs a study needs and how far each has come. Its only memory is the run folders."""

    def __init__(self, design: Design, folder: Path) -> None:
        self.design = design
        self.folder = folder
        self.metrics = metrics_of(design)
        """The verdict is about the first."""
        self.failures: dict[str | None, str] = {}
        """Why runs ended in an error or cannot be read. The next command tries them again."""
        self.runs: list[Run] = []
        self.searches: dict[str, Search] = {}
        self.cells: dict[tuple[str, str], Cell] = {}
        """The design's, with the settings that tuning has given them so far."""
        self._records: dict[str | None, RunRecord | None] = {None: None}
        self._scores: dict[str | None, dict[str, float] | None] = {}
        self._run = functools.cache(Run)
        self.refresh()

    def refresh(self) -> None:
        """Look again at the runs that had not ended, and draw the consequences."""
        self._records = {
            name: record
            for name, record in self._records.items()
            if name is None or record is not None
        }
        self._scores = {name: each for name, each in self._scores.items() if each}
        self.runs = []
        if self.design.tuned_rungs:
            self.searches = {arm.name: self._search(arm.name) for arm in self.design.arms}
        for place, untuned in self.design.cells.items():
            point = self._point(untuned)
            self.cells[place] = cell = self.design.tuned(untuned, point or {})
            purpose: Purpose = "held_out" if cell.rung == self.design.held_out else "ladder"
            rate = None if point is None else point.get(RateRule, cell.config.optimizer.lr)
            for seed in cell.seeds:
                self.runs += [self._run(cell, seed, name, purpose, rate) for name in cell.steps]
        self._share_first_stages()

    def _share_first_stages(self) -> None:
        leaders: dict[str, Run] = {}
        for index, run in enumerate(self.runs):
            if run.opening and (leader := leaders.setdefault(run.opening, run)).name != run.name:
                self.runs[index] = self._run(
                    run.cell, run.seed, run.budget, run.purpose, run.lr, run.searches, leader
                )

    def _search(self, arm: str) -> Search:
        tuning = self.design.study.tuning
        assert tuning is not None
        cells = [self.design.cells[arm, rung] for rung in self.design.tuned_rungs]
        curves = {
            cell.rung: search_in_turn(tuning, cell.params, functools.partial(self._trial, cell))
            for cell in cells
        }
        return Search.of(curves, {RateRule: 0.0} if cells[0].config.model.uses_mup else {})

    def _trial(self, cell: Cell, setting: Setting, point: Point) -> float | None:
        point = _following(cell.arm.rules, cell) | point
        try:
            cell = self.design.tuned(cell, point)
        except UserError:
            return math.nan  # The search has widened to a batch size that the run cannot have.
        rate = point.get(RateRule, cell.config.optimizer.lr)
        run = self._run(cell, cell.seeds[0], cell.first_budget, "tuning", rate, setting)
        self.runs.append(run)
        if (loss := self.loss(run)) is not None:
            return loss
        return {"diverged": math.inf, "failed": math.nan}.get(self.status(run))

    def _point(self, cell: Cell) -> Point | None:
        """The best values tried at its rung, or else the rules'. None until they are known."""
        point = _following(self.rules(cell.arm), cell)
        if search := self.searches.get(cell.arm.name):
            point |= {s: curve.best for s, curve in search.settled(cell.rung).items() if curve.best}
        return point if all(setting in point for setting in self.design.study.searched) else None

    def rules(self, arm: Arm) -> dict[Setting, Rule]:
        """Those that it was given, and those that its search has fitted."""
        return arm.rules | (self.searches[arm.name].rules if self.searches else {})

    def regret(self, run: Run) -> float | None:
        """The share of its loss that the best settings would be expected to save, if searched."""
        cell, rules = run.cell, self.rules(run.cell.arm)
        curves = self.searches[cell.arm.name].settled(cell.rung) if self.searches else {}
        longer = math.log(run.steps / cell.steps[cell.first_budget])
        regrets = [
            (curves[s].regret if s in curves else rule.regret(cell.params, run.settings[s.field()]))
            + rule.search.curvature * (_BUDGET_SPREAD * longer) ** 2
            for s, rule in rules.items()
            if rule.search and run.lr
        ]
        return float(f"{sum(regrets):.3g}") if regrets else None

    @property
    def endpoints(self) -> list[Run]:
        """The runs that the verdict rests on."""
        return [run for run in self.runs if run.purpose != "tuning"]

    def path(self, run: Run) -> Path:
        return self.folder / "runs" / str(run.name)

    def record(self, run: Run) -> RunRecord | None:
        """The record of a run that has finished or diverged."""
        if run.name not in self._records:
            self._records[run.name] = self._read(run, _ended)
        return self._records[run.name]

    def _read(self, run: Run, reader: Callable[[Run, RunFolder], _T]) -> _T | None:
        """What is wrong with one run's folder fails that run alone."""
        try:
            return reader(run, RunFolder(self.path(run)))
        except UserError as error:
            self.failures[run.name] = f"{error} To train the run anew, rename its folder."
            return None

    def status(self, run: Run) -> Status:
        """One that has trained but lacks a score waits again, for its trainer to score it."""
        if (record := self.record(run)) and record.status != "finished":
            return "diverged"
        if record and (run.purpose == "tuning" or self._all_scores(run) is not None):
            return "finished"
        return "failed" if run.name in self.failures else "waiting"

    def _all_scores(self, run: Run) -> dict[str, float] | None:
        if run.name not in self._scores:
            self._scores[run.name] = self._read(run, _scores)
        return self._scores[run.name]

    def loss(self, run: Run) -> float | None:
        record = self.record(run)
        return record.loss if record and record.status == "finished" else None

    def scores(self, run: Run) -> dict[str, float]:
        """Of a finished run: on its held-out episodes if it ends with RL, and on the sets."""
        if self.status(run) != "finished":
            return {}
        return self._all_scores(run) or {}

    def later_trials(self) -> list[Run]:
        """Stand-ins for the runs that the searches are sure to need once they reach a setting."""
        grids = self.design.study.tuning.grids if self.design.study.tuning else {}
        trials = []
        for arm, search in self.searches.items():
            for rung, curves in search.curves.items():
                cell = self.design.cells[arm, rung]
                count = sum(len(grids[setting]) - 1 for setting in grids.keys() - curves.keys())
                trials += [Run(cell, cell.seeds[0], cell.first_budget, "tuning", None)] * count
        return trials

    def distinct(self) -> list[Run]:
        """One run for each folder that the study will fill."""
        runs: dict[object, Run] = {}
        for run in self.runs:
            reuses_a_trial = run.cell.rung in self.design.tuned_rungs and (
                run.seed,
                run.budget,
            ) == (run.cell.seeds[0], run.cell.first_budget)
            if run.name or not reuses_a_trial:
                first = runs.setdefault(run.name or run, run)
                if self.status(first) != self.status(run):  # A trial needs no scores on the sets.
                    runs[run.name] = run
        return list(runs.values())


def _following(rules: dict[Setting, Rule], cell: Cell) -> Point:
    """A batch that grows keeps to doublings of the config's own, which the mesh divides."""
    point = {setting: rule.at(cell.params) for setting, rule in rules.items()}
    if BatchRule in rules and rules[BatchRule].exponent:
        own = cell.config.train.batch_size
        point[BatchRule] = BatchRule.rounded(own * 2 ** round(math.log2(point[BatchRule] / own)))
    return point


def _ended(run: Run, folder: RunFolder) -> RunRecord | None:
    if not (record := folder.record()) or record.status == "running":
        return None
    if record.data_fingerprint != run.cell.fingerprint:
        raise UserError(f"The text changed under the study, and {folder.path} trained on the new.")
    if not agree(weights_among(read_inputs(folder.path) or run.inputs), weights_among(run.inputs)):
        raise UserError(f"Weights changed under the study, and {folder.path} took the new.")
    return record


def _scores(run: Run, folder: RunFolder) -> dict[str, float] | None:
    """None if it lacks those of an evaluation set."""
    sets = run.cell.sets
    stored = folder.scores() if sets else {}
    found = {name: stored[s.fingerprint] for name, s in sets.items() if s.fingerprint in stored}
    played = _episode_scores(folder) if run.cell.stages[-1].config.rl else {}
    return columns(found) | played if len(found) == len(sets) else None


def _episode_scores(folder: RunFolder) -> dict[str, float]:
    """All that its last evaluation says of episodes, and its first, which comes before RL."""
    played = [row for row in folder.metrics() if "eval_failed" in row]
    if not played or "eval_reward" not in played[-1]:
        return {}
    return {
        when + key.removeprefix("eval_"): value
        for when, row in (("", played[-1]), (BEFORE, played[0]))
        for key, value in row.items()
        if key.startswith("eval_") and key != "eval_loss" and value is not None
    }
