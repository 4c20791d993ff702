"""Which runs can start now, and the files that their trainers read."""

from collections.abc import Collection
from pathlib import Path

from kimijax.config.base import Raw
from kimijax.config.loading import to_yaml
from kimijax.launch import trainer
from kimijax.runs.folder import RunFolder
from kimijax.storage.files import write_atomic
from kimijax.sweeps.held_out import write_predictions
from kimijax.sweeps.runs import Ledger, Run


def waiting(ledger: Ledger) -> list[Run]:
    """The runs that have not ended, but for those whose rate the search has yet to choose."""
    return [run for run in ledger.distinct() if run.name and ledger.status(run) == "waiting"]


class Frontier:
    """The runs that wait for no other: not for a rate, a trunk or a prediction."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._predicted = False
        self._written: set[Run] = set()

    def ready(self, under_way: Collection[str | None]) -> dict[Path, Run]:
        """By folder, the most urgent first, each with its config written beside that folder."""
        runs = waiting(self._ledger)
        if lower := [run for run in runs if run.purpose != "held_out"]:
            runs = lower
        elif not self._predicted:
            write_predictions(self._ledger)
            self._predicted = True
        unfinished = {*under_way, *(run.name for run in runs)}
        runs = [
            run
            for run in runs
            if run.name not in under_way and not (run.parent and run.parent.name in unfinished)
        ]
        # Tuning holds up the rest. After it, the longest first, so that workers end together.
        runs.sort(key=lambda run: (run.purpose != "tuning", -_trunk_flops(run)))
        for run in set(runs) - self._written:
            self._write_config(run)
        self._written.update(runs)
        return {self._ledger.path(run): run for run in runs}

    def _write_config(self, run: Run) -> None:
        copies = (self._ledger.folder / "plugins").resolve()
        plugins = [str(copies / each.copy_to(copies, each.digest)) for each in run.cell.plugins]
        config = run.config.override({"plugins": plugins, "train.fork": self._fork(run)})
        write_atomic(trainer.config_file(self._ledger.path(run)), to_yaml(config.to_raw()))

    def _fork(self, run: Run) -> Raw | None:
        """Start from the latest checkpoint that a shorter budget or a leader has left."""
        parent = run.parent
        while parent:
            path = self._ledger.path(parent)
            steps = [s for s in RunFolder(path).checkpoint_steps() if s <= parent.branch_step]
            if steps:
                return {"run": str(path.resolve()), "step": max(steps)}
            parent = parent.parent
        return None


def _trunk_flops(run: Run) -> float:
    """The work that has to follow in order, from this run to the end of its longest budget."""
    if run.purpose == "tuning" or not run.trunk:
        return run.flops
    inherited = run.steps - run.own_steps
    return (max(run.cell.steps.values()) - inherited) * run.cell.flops_per_step
