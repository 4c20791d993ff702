"""A study's finished runs as input for `kimijax.fit`."""

import dataclasses
import statistics
from collections.abc import Iterable

from kimijax.fit import Result
from kimijax.sweeps.design import Design
from kimijax.sweeps.runs import Ledger, Run


def metric(design: Design) -> str:
    """What is compared. Losses per token mean nothing across tokenizers."""
    tokenizers = {cell.corpus.tokenizer.fingerprint for cell in design.cells.values()}
    return "loss" if len(tokenizers) == 1 else "bits_per_byte"


def results(ledger: Ledger, runs: Iterable[Run]) -> dict[Run, Result]:
    """A result for each of the runs that has finished."""
    measure = metric(ledger.design)
    return {
        run: Result(
            arm=run.cell.arm.name,
            flops=run.flops,
            loss=getattr(record, measure),
            seed=run.seed,
            rung=run.cell.rung,
            trunk=run.trunk,
            params=run.cell.params,
            tokens=run.tokens,
            seconds=record.seconds,
        )
        for run in runs
        if (record := ledger.record(run)) and record.status == "finished"
    }


def best_sizes(found: dict[Run, Result]) -> list[Result]:
    """An IsoFLOP grid as a ladder: each budget is a rung, held by the arm's best size there."""
    grid: dict[tuple[str, str], dict[str, list[Result]]] = {}
    for run, result in found.items():
        sizes = grid.setdefault((result.arm, run.budget), {})
        sizes.setdefault(run.cell.rung, []).append(result)
    return [
        dataclasses.replace(result, rung=budget, trunk=None)
        for (_, budget), sizes in grid.items()
        for result in min(sizes.values(), key=mean_loss)
    ]


def mean_loss(seeds: Iterable[Result]) -> float:
    return statistics.fmean(result.loss for result in seeds)
