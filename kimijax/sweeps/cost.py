"""What a study will cost, before anything is spent."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kimijax.display.formatting import duration
from kimijax.launch.base import Launcher
from kimijax.plan.counts import sampling_flops
from kimijax.runs.stages import stages_of
from kimijax.sweeps import folder
from kimijax.sweeps.config import Study
from kimijax.sweeps.fairness import Finding, findings
from kimijax.sweeps.grid import Cell, Design
from kimijax.sweeps.runs import Ledger, Run

START_SECONDS = 20.0
"""What a run typically takes to start, compile and be scored."""


class Clock:
    """Guesses a run's time from the measured run most like it, or else from an assumed speed."""

    def __init__(self, ledger: Ledger, assumed_speed: float) -> None:
        self._ledger, self._assumed_speed = ledger, assumed_speed
        self.start_seconds = START_SECONDS
        self.speeds = {
            run.cell: run.flops / record.seconds
            for run in ledger.runs
            if (record := ledger.record(run)) and record.status == "finished" and record.seconds
        }

    def training_seconds(self, cell: Cell, steps: int) -> float:
        def unlikeness(other: Cell) -> tuple[bool, float]:
            return other.arm is not cell.arm, abs(math.log(other.params / cell.params))

        nearest = min(self.speeds, key=unlikeness, default=None)
        speed = self.speeds[nearest] if nearest else self._assumed_speed
        return steps * cell.flops_per_step / speed

    def seconds(self, run: Run) -> float:
        steps = 0 if self._ledger.record(run) else run.own_steps
        return self.start_seconds + self.training_seconds(run.cell, steps)


def makespan(seconds: Iterable[float], workers: int) -> float:
    """When the last job ends, if the longest start first."""
    loads = [0.0] * workers
    for job in sorted(seconds, reverse=True):
        heapq.heapreplace(loads, loads[0] + job)
    return max(loads)


@dataclass(frozen=True)
class PlannedRung:
    """The baseline at one rung, with its longest budget."""

    rung: str
    params_active: int
    params_total: int
    steps: int
    tokens: int
    flops: float


@dataclass(frozen=True)
class StudyPlan:
    name: str
    arms: list[str]
    rungs: list[PlannedRung]
    runs: int
    tuning_runs: int
    """Included in `runs`. Widening the search, or repeating it for the rate, may add more."""
    runs_left: int
    flops: float
    flops_left: float
    sampling_flops: float
    """At most, for RL's episodes. It is not part of `flops`."""
    tuning_flops: float
    flops_saved_by_trunks: float
    tokens_needed: int
    """By the run that makes the most passes over its data."""
    tokens_at_hand: int
    """0 for a task, whose rows are generated."""
    epochs: float
    workers: int
    seconds_left: float
    time_basis: str
    findings: list[Finding]

    def to_raw(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        width = max(4, *(len(rung.rung) for rung in self.rungs))
        lines = [
            f"Study {self.name}: {', '.join(self.arms)}",
            f"  {'rung':<{width}} {'active params':>15} {'steps':>9} {'tokens':>17} {'FLOPs':>9}",
        ]
        lines += [
            f"  {rung.rung:<{width}} {rung.params_active:>15,} {rung.steps:>9,} "
            f"{rung.tokens:>17,} {rung.flops:>9.2e}"
            for rung in self.rungs
        ]
        runs = f"Runs:   {self.runs}, of which {self.runs_left} are still to run"
        flops = f"FLOPs:  {self.flops:.2e}, of which {self.flops_left:.2e} are still to spend"
        if self.tuning_runs:
            runs += f"; {self.tuning_runs} are tuning runs, and the search may add more"
            flops += f"; tuning takes {self.tuning_flops:.2e}"
        if self.flops_saved_by_trunks:
            flops += f"; trunks save another {self.flops_saved_by_trunks:.2e}"
        if self.sampling_flops:
            flops += f"; sampling adds at most {self.sampling_flops:.2e}, and is not in the time"
        supply = f"{self.tokens_at_hand:,} at hand" if self.tokens_at_hand else "all generated"
        return "\n".join(
            [
                *lines,
                runs,
                flops,
                f"Tokens: {self.tokens_needed:,} for one run, {supply}",
                f"Time:   about {duration(self.seconds_left)}, up to {self.workers} at a time "
                f"({self.time_basis})",
                *(f"Fairness: {finding.message}" for finding in self.findings),
            ]
        )


def default_folder(study: Study) -> Path:
    return Path("runs", study.name)


def plan_study(study: Study, out: Path | None = None) -> StudyPlan:
    """Check a study and count its cost. Runs already in `out` are neither counted nor changed."""
    out = out or default_folder(study)
    folder.check(out)
    design = Design(study, out)
    return cost_of(Ledger(design, out), study.launch.build(design, out))


def cost_of(ledger: Ledger, launcher: Launcher) -> StudyPlan:
    design = ledger.design
    runs = ledger.distinct() + ledger.later_trials()
    left = [run for run in runs if ledger.status(run) == "waiting"]
    trials = [run for run in runs if run.purpose == "tuning"]
    hungriest = max(runs, key=lambda run: (run.epochs, run.tokens))

    clock = Clock(ledger, launcher.speed)
    basis = f"a rough guess, assuming {launcher.speed:.0e} FLOP/s per run"
    if clock.speeds:
        basis = "from the speed of this study's finished runs"
    return StudyPlan(
        name=design.study.name,
        arms=[arm.name for arm in design.arms],
        rungs=[_planned_rung(design, rung) for rung in design.rungs],
        runs=len(runs),
        tuning_runs=len(trials),
        runs_left=len(left),
        flops=_spent(runs),
        flops_left=_spent([run for run in left if not ledger.record(run)]),
        sampling_flops=sum(map(_sampling, runs)),
        tuning_flops=_spent(trials),
        flops_saved_by_trunks=sum(run.flops - run.own_flops for run in runs),
        tokens_needed=sum(hungriest.drawn),
        tokens_at_hand=hungriest.cell.corpora[0].train_tokens,
        epochs=hungriest.epochs,
        workers=launcher.workers,
        seconds_left=makespan(map(clock.seconds, left), launcher.workers),
        time_basis=basis,
        findings=findings(ledger),
    )


def _spent(runs: list[Run]) -> float:
    return sum(run.own_flops for run in runs)


def _sampling(run: Run) -> float:
    if not any(stage.config.rl for stage in run.cell.stages):
        return 0.0
    return sum(map(sampling_flops, stages_of(run.config)))


def _planned_rung(design: Design, rung: str) -> PlannedRung:
    cell = design.cells[design.baseline, rung]
    steps = max(cell.stage_steps.values(), key=sum)
    tokens, flops = sum(cell.tokens(steps)), cell.flops(steps)
    return PlannedRung(rung, cell.params, cell.params_total, sum(steps), tokens, flops)
