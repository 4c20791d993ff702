"""The state of a study: the runs that it needs, given the runs that have ended so far."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from kimijax.errors import UserError
from kimijax.evaluate.sets import columns
from kimijax.fit import Comparison, Differences, Result, compare
from kimijax.fit.observations import grouped
from kimijax.fit.optima import frontier
from kimijax.results.schema import BEFORE, Manifest, Purpose, RunEntry, Status
from kimijax.runs.folder import RunFolder
from kimijax.runs.inputs import agree, read_inputs, weights_among
from kimijax.runs.schema import RunRecord
from kimijax.sweeps.arms import Arm
from kimijax.sweeps.grid import Design, GridPoint
from kimijax.sweeps.lr_search import ArmSearch, Values, search_in_turn
from kimijax.sweeps.metrics import Metric, metrics_of
from kimijax.sweeps.rules import BatchRule, LearningRateRule, Rule, Setting
from kimijax.sweeps.runs import Run

_T = TypeVar("_T")
_BUDGET_SPREAD = 0.15
"""The standard error of the exponent by which the best settings move with the length of a run."""


class StudyState:
    """The runs that a study needs and how far each has come, all derived from the run folders.

    Attributes:
        metrics: the metrics to compare by. The verdict is about the first.
        failures: why runs ended in an error or cannot be read. The next command tries them again.
        points: the design's points, with the settings that tuning has given them so far.
    """

    def __init__(self, design: Design, folder: Path) -> None:
        self.design = design
        self.folder = folder
        self.metrics = metrics_of(design)
        self.failures: dict[str | None, str] = {}
        self.runs: list[Run] = []
        self.searches: dict[str, ArmSearch] = {}
        self.points: dict[tuple[str, str], GridPoint] = {}
        self._records: dict[str | None, RunRecord | None] = {None: None}
        self._scores: dict[str | None, dict[str, float] | None] = {}
        self._run = functools.cache(Run)
        self.refresh()

    def refresh(self) -> None:
        """Read the runs that had not ended again, and work out which runs now follow."""
        self._records = {name: each for name, each in self._records.items() if each or not name}
        self._scores = {name: each for name, each in self._scores.items() if each}
        self.runs = []
        if self.design.tuned_rungs:
            self.searches = {arm.name: self._search(arm.name) for arm in self.design.arms}
        for place, untuned in self.design.points.items():
            values = self._values(untuned)
            self.points[place] = point = self.design.tuned(untuned, values or {})
            purpose: Purpose = "held_out" if point.rung == self.design.held_out else "ladder"
            lr = None if values is None else values.get(LearningRateRule, point.config.optimizer.lr)
            for seed in point.seeds:
                self.runs += [self._run(point, seed, name, purpose, lr) for name in point.steps]
        self._share_first_stages()

    def _share_first_stages(self) -> None:
        leaders: dict[str, Run] = {}
        for index, run in enumerate(self.runs):
            stage = run.first_stage_digest
            if stage and (leader := leaders.setdefault(stage, run)).name != run.name:
                fields = run.point, run.seed, run.budget, run.purpose, run.lr, run.searches
                self.runs[index] = self._run(*fields, leader)

    def _search(self, arm: str) -> ArmSearch:
        tuning = self.design.study.tuning
        assert tuning is not None
        points = [self.design.points[arm, rung] for rung in self.design.tuned_rungs]
        curves = {
            point.rung: search_in_turn(tuning, point.params, functools.partial(self._trial, point))
            for point in points
        }
        return ArmSearch(curves, points[0].config.model.uses_mup)

    def _trial(self, point: GridPoint, setting: Setting, values: Values) -> float | None:
        values = _following(point.arm.rules, point) | values
        try:
            point = self.design.tuned(point, values)
        except UserError:
            return math.nan  # The search has widened to a batch size that the run cannot have.
        lr = values.get(LearningRateRule, point.config.optimizer.lr)
        run = self._run(point, point.seeds[0], point.first_budget, "tuning", lr, setting)
        self.runs.append(run)
        if (record := self.record(run)) and record.status == "finished":
            return record.loss
        return {"diverged": math.inf, "failed": math.nan}.get(self.status(run))

    def _values(self, point: GridPoint) -> Values | None:
        """Return the best values tried at its rung, or else the rules', or None until known."""
        values = _following(self.rules(point.arm), point)
        if search := self.searches.get(point.arm.name):
            values |= {s: c.best for s, c in search.settled(point.rung).items() if c.best}
        return values if all(setting in values for setting in self.design.study.searched) else None

    def rules(self, arm: Arm) -> dict[Setting, Rule]:
        """Return the rules that an arm was given, and those that its search has fitted."""
        return arm.rules | (self.searches[arm.name].rules if self.searches else {})

    def regret(self, run: Run) -> float | None:
        """Return the share of a run's loss that the best settings would be expected to save."""
        point, rules = run.point, self.rules(run.point.arm)
        curves = self.searches[point.arm.name].settled(point.rung) if self.searches else {}
        longer = math.log(run.steps / point.steps[point.first_budget])
        regrets = []
        for setting, rule in rules.items():
            if rule.search and run.lr:
                curve, used = curves.get(setting), run.settings[setting.field()]
                own = curve.regret if curve else rule.regret(point.params, used)
                regrets.append(own + rule.search.curvature * (_BUDGET_SPREAD * longer) ** 2)
        return float(f"{sum(regrets):.3g}") if regrets else None

    @property
    def endpoints(self) -> list[Run]:
        """The runs that the verdict rests on."""
        return [run for run in self.runs if run.purpose != "tuning"]

    def path(self, run: Run) -> Path:
        return self.folder / "runs" / str(run.name)

    def record(self, run: Run) -> RunRecord | None:
        """Return the record of a run that has finished or diverged."""
        if run.name not in self._records:
            self._records[run.name] = self._read(run, _ended)
        return self._records[run.name]

    def _read(self, run: Run, reader: Callable[[Run, RunFolder], _T]) -> _T | None:
        """Read from a run's folder. Whatever is wrong with it fails that run alone."""
        try:
            return reader(run, RunFolder(self.path(run)))
        except UserError as error:
            self.failures[run.name] = f"{error} To train the run anew, rename its folder."
            return None

    def status(self, run: Run) -> Status:
        """Return a run's status. One that lacks only a score waits, for its trainer to score it."""
        if (record := self.record(run)) and record.status != "finished":
            return "diverged"
        if record and (run.purpose == "tuning" or self._all_scores(run) is not None):
            return "finished"
        return "failed" if run.name in self.failures else "waiting"

    def _all_scores(self, run: Run) -> dict[str, float] | None:
        if run.name not in self._scores:
            self._scores[run.name] = self._read(run, _scores)
        return self._scores[run.name]

    def scores(self, run: Run) -> dict[str, float]:
        """Return a finished run's scores on the evaluation sets and, after RL, on its episodes."""
        return (self._all_scores(run) or {}) if self.status(run) == "finished" else {}

    def with_status(self, status: Status, runs: Iterable[Run]) -> list[Run]:
        return [run for run in runs if self.status(run) == status]

    def results(self, runs: Iterable[Run], metric: Metric) -> dict[Run, Result]:
        """Return the input to a fit for each of these runs that has finished."""
        found = {}
        for run in self.with_status("finished", runs):
            entry = self.entry(run)
            fields = {name: getattr(entry, name) for name in Result.__dataclass_fields__}
            value = entry.scores[metric.column] if metric.of_set else getattr(entry, metric.name)
            found[run] = replace(Result(**fields), loss=math.nan if value is None else value)
        return found

    def compare(self, runs: Iterable[Run], metric: Metric) -> Comparison | Differences:
        """Compare the arms by those runs that have finished, or raise `UserError`."""
        design, found = self.design, self.results(runs, metric)
        if design.scored_differently and not metric.of_set and not design.study.metric:
            raise UserError(
                "The arms are scored on different data, and have no text in common to be scored "
                "on. To compare their own scores all the same, set `metric`."
            )
        results, warnings = list(found.values()), list[str]()
        if design.study.flops:
            budgets = grouped(found, lambda run: run.budget)
            by_budget = {name: [found[run] for run in own] for name, own in budgets.items()}
            results, warnings = frontier(by_budget, higher_is_better=metric.higher_is_better)
        fit = compare(results, design.baseline, higher_is_better=metric.higher_is_better)
        fit.warnings.extend(warnings)
        return fit

    def entry(self, run: Run) -> RunEntry:
        record, status = self.record(run), self.status(run)
        finished = record if status == "finished" else None
        return RunEntry(
            arm=run.point.arm.name,
            rung=run.point.rung,
            seed=run.seed,
            budget=run.budget,
            purpose=run.purpose,
            folder=run.name and f"runs/{run.name}",
            status=status,
            reason=self.failures[run.name] if status == "failed" else record and record.reason,
            steps=run.steps,
            tokens=run.tokens,
            flops=run.flops,
            params=run.point.params,
            params_total=run.point.params_total,
            **run.settings,
            searches=run.searches and run.searches.field(),
            tuning_regret=None if run.searches else self.regret(run),
            eval_set=self.metrics[0].contents(run.point),
            trunk=run.trunk,
            loss=finished and finished.loss,
            bits_per_byte=finished and finished.bits_per_byte,
            accuracy=finished and finished.accuracy,
            scores=self.scores(run),
            seconds=record and record.seconds,
        )

    def manifest(self) -> Manifest:
        design = self.design
        return Manifest(
            name=design.study.name,
            notes=design.study.notes,
            baseline=design.baseline,
            arms=[arm.name for arm in design.arms],
            rungs=design.rungs,
            held_out=design.held_out,
            has_rl=design.has_rl,
            runs=list(map(self.entry, self.runs)),
            config=design.study.to_raw(),
        )

    def later_trials(self) -> list[Run]:
        """Return placeholders for the runs that the searches will need for their later settings."""
        grids = self.design.study.tuning.grids if self.design.study.tuning else {}
        trials = []
        for arm, search in self.searches.items():
            for rung, curves in search.curves.items():
                point = self.design.points[arm, rung]
                count = sum(len(grids[setting]) - 1 for setting in grids.keys() - curves.keys())
                trials += [Run(point, point.seeds[0], point.first_budget, "tuning", None)] * count
        return trials

    def distinct(self) -> list[Run]:
        """Return one run for each folder that the study will fill."""
        runs: dict[object, Run] = {}
        for run in self.runs:
            is_first = run.seed == run.point.seeds[0] and run.budget == run.point.first_budget
            reuses_a_trial = is_first and run.point.rung in self.design.tuned_rungs
            if run.name or not reuses_a_trial:
                first = runs.setdefault(run.name or run, run)
                if self.status(first) != self.status(run):  # A trial needs no scores on the sets.
                    runs[run.name] = run
        return list(runs.values())


def _following(rules: dict[Setting, Rule], point: GridPoint) -> Values:
    """Apply the rules. A batch size that scales is a doubling of the config's, to suit the mesh."""
    values = {setting: rule.at(point.params) for setting, rule in rules.items()}
    if BatchRule in rules and rules[BatchRule].exponent:
        own = point.config.train.batch_size
        values[BatchRule] = BatchRule.rounded(own * 2 ** round(math.log2(values[BatchRule] / own)))
    return values


def _ended(run: Run, folder: RunFolder) -> RunRecord | None:
    if not (record := folder.record()) or record.status == "running":
        return None
    if record.data_fingerprint != run.point.fingerprint:
        raise UserError(f"The text changed under the study, and {folder.path} trained on the new.")
    if not agree(weights_among(read_inputs(folder.path) or run.inputs), weights_among(run.inputs)):
        raise UserError(f"Weights changed under the study, and {folder.path} took the new.")
    return record


def _scores(run: Run, folder: RunFolder) -> dict[str, float] | None:
    """Return a run's scores, or None if it lacks those of an evaluation set."""
    sets = run.point.sets
    stored = folder.scores() if sets else {}
    found = {name: stored[s.fingerprint] for name, s in sets.items() if s.fingerprint in stored}
    evaluations = _episode_scores(folder) if run.point.stages[-1].config.rl else {}
    return columns(found) | evaluations if len(found) == len(sets) else None


def _episode_scores(folder: RunFolder) -> dict[str, float]:
    """Return the episode metrics of a run's last evaluation, and of its first, before RL."""
    evaluations = [row for row in folder.metrics() if "eval_failed" in row]
    if not evaluations or "eval_reward" not in evaluations[-1]:
        return {}
    return {
        when + key.removeprefix("eval_"): value
        for when, row in (("", evaluations[-1]), (BEFORE, evaluations[0]))
        for key, value in row.items()
        if key.startswith("eval_") and key != "eval_loss" and value is not None
    }
