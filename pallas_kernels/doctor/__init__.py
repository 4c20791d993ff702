"""Checking, tuning and timing every kernel on the device at hand."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence

import jax

from pallas_kernels import backends, chips, sizes, store, tuning
from pallas_kernels.doctor import peers, timing
from pallas_kernels.doctor.report import Checked, Report, Timed
from pallas_kernels.problems import KDA, Attention, Problem
from pallas_kernels.self_check import Check, describe

logger = logging.getLogger(__name__)


def examine(ops: Sequence[str] = backends.OPS) -> Report:
    """Examine the ops. What passes and what is fastest is stored for later calls."""

    def chosen(problems: Mapping[str, Problem]) -> list[tuple[str, Problem]]:
        return [(name, each) for name, each in problems.items() if each.op in ops]

    platform, kind = chips.traced_for()
    device = jax.local_devices()[0]
    report = Report(kind, store.versions(device), str(store.folder(device)))
    for name, problem in chosen(sizes.TINY):
        _check(report, name, Check(dataclasses.replace(problem, dtype="float32"), "xla"))
        if platform not in backends.PALLAS:
            for backend in _usable(report, backends.PALLAS):
                _check(report, name, Check(problem, backend, interpret=True))

    if platform in backends.PALLAS:
        native = list(_usable(report, [platform], kind))
        benchmarks = chosen(sizes.MODELS | sizes.SMALL_RUNG)
    else:
        native, benchmarks = [], chosen(sizes.SMALL_RUNG)
        report.notes.append(
            "There is no accelerator here. The Pallas kernels were only interpreted, at tiny "
            "sizes, and the timings are XLA's, which say nothing about a TPU or a GPU."
        )
    for name, problem in benchmarks:
        for backend in native:
            _tune(report, name, problem, backend)
        _time(report, name, problem, "xla", timing.ours(problem, "xla"))
        for peer in peers.installed(problem.op, platform):
            _time(report, name, problem, peer.name, *peer.variants(problem))
    return report


def _usable(report: Report, names: Sequence[str], kind: str | None = None) -> Iterator[str]:
    """Those that run on a `kind` of device or, without one, in an interpreter."""
    for name in names:
        if reason := (kind and backends.unfit(name, kind)) or backends.unavailable(name, not kind):
            note = f"The {name} back end was left out: {reason}."
            report.notes += [note] * (note not in report.notes)
        else:
            yield name


def _check(report: Report, name: str, check: Check) -> bool:
    verdict = check.verdict(again=True)
    report.checks.append(Checked.of(name, check, verdict))
    return not verdict.failure


def _tune(report: Report, name: str, problem: Problem, backend: str) -> None:
    """Only tiles that pass the check are timed. The winners are then checked as models use them."""
    candidates = backends.module(problem.op, backend).CANDIDATES
    sound = [t for t in candidates if _check(report, name, Check(problem.shrunk(), backend, t))]
    if not sound:
        return
    best = _time(report, name, problem, backend, *(timing.ours(problem, backend, t) for t in sound))
    if best is None:
        return
    if not tuning.remember(problem, backend, sound[best]):
        report.notes.append(f"The tiles for {name} were not stored: {report.cache} is read-only.")
    if isinstance(problem, KDA | Attention):
        packed = dataclasses.replace(problem, packed=True)
        _check(report, f"{name}, packed", Check(packed.shrunk(), backend, sound[best]))
    exact = dataclasses.replace(problem, dtype="float32")
    _check(report, name, Check(exact.shrunk(), backend, candidates[0]))


def _time(
    report: Report, name: str, problem: Problem, who: str, *variants: timing.Variant
) -> int | None:
    """Add a row for the fastest variant and return its index, or a row that says why none ran."""
    logger.info("%s: timing %s", name, who)
    times, failure = {}, None
    for index, variant in enumerate(variants):
        try:
            with contextlib.redirect_stdout(sys.stderr):  # peers print
                times[index] = tuple(map(timing.seconds, variant.prepare()))
        except Exception as error:
            failure = describe(error)
    if not times:
        report.timings.append(Timed(name, problem.op, who, failure=failure))
        return None
    best = min(times, key=lambda index: times[index][1])
    chip = chips.find(report.device)
    report.timings.append(Timed.of(name, problem, who, variants[best].setting, times[best], chip))
    return best
