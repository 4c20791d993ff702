"""What differs between arms, and what would make their comparison unfair."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kimijax.config.base import leaves
from kimijax.evaluate.sets import COMMON
from kimijax.fit.layout import grouped
from kimijax.sweeps.grid import WARMUP_KEY, Cell, Design
from kimijax.sweeps.rules import RateRule
from kimijax.sweeps.runs import Ledger

_FLOPS_TOLERANCE = 0.02
_SET_BY_THE_STUDY = ("seed", "plugins", "train.steps", "optimizer.lr", WARMUP_KEY)
_FOR_SCORING = ("data.eval.", "data.also_held_out")


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str


def differences(design: Design) -> dict[str, dict[str, dict[str, Any]]]:
    """For each arm, the settings in which it differs from the baseline on the lowest rung."""
    rung = design.rungs[0]
    baseline = _settings(design.cells[design.baseline, rung])
    found = {}
    for arm in design.arms[1:]:
        own = _settings(design.cells[arm.name, rung])
        # A setting that only one side has comes with a change of kind, which is listed.
        changed = [key for key in own if key in baseline and own[key] != baseline[key]]
        stated = {key for overrides in arm.overrides for key, _ in leaves(overrides)}
        changed += [key for key in own if key not in baseline and key in stated]
        found[arm.name] = {key: {"baseline": baseline.get(key), "arm": own[key]} for key in changed}
    return found


def _settings(cell: Cell) -> dict[str, Any]:
    settings = leaves(cell.config.to_raw())
    own = ((key, value) for key, value in settings if not key.startswith(_FOR_SCORING))
    return {key: value for key, value in own if key not in _SET_BY_THE_STUDY}


def findings(ledger: Ledger) -> list[Finding]:
    """Every reason to distrust the comparison. Most are known before anything runs."""
    design = ledger.design
    checks = {
        "unequal_tuning": itertools.chain(_unequal_search(ledger), _unequal_rates(ledger)),
        "rate_on_edge": _edges(ledger),
        "unmatched_flops": _unmatched_flops(ledger),
        "different_data": _different_data(design),
        "different_tasks": _different_tasks(design),
        "different_software": _different_software(ledger),
        "unpaired_seeds": _unpaired_seeds(design),
        "identical_arms": _identical_arms(ledger),
        "repeated_data": _repeated_data(ledger),
        "uncooled": _uncooled(design),
        "diverged": _lost_runs(ledger, "diverged"),
        "failed": _lost_runs(ledger, "failed"),
    }
    return [Finding(kind, message) for kind, messages in checks.items() for message in messages]


def _pairs(design: Design, arm: str) -> list[tuple[Cell, Cell]]:
    return [(design.cells[arm, rung], design.cells[design.baseline, rung]) for rung in design.rungs]


def _variants(design: Design) -> list[str]:
    return [arm.name for arm in design.arms[1:]]


def _unequal_search(ledger: Ledger) -> Iterator[str]:
    failed = [run for run in ledger.runs if ledger.status(run) == "failed"]
    for arm, search in ledger.searches.items():
        if lost := sum(run.purpose == "tuning" and run.cell.arm.name == arm for run in failed):
            yield f"{lost} of {arm}'s tuning runs failed, so its search is not the others' equal."
        if search.complete and not search.rules:
            yield f"No tuning run of {arm} finished, so it has no rate and was not trained."


def _unequal_rates(ledger: Ledger) -> Iterator[str]:
    design = ledger.design
    if RateRule in design.study.searched:
        return
    rates = {(run.cell.arm.name, run.cell.rung): run.lr for run in ledger.endpoints}
    for arm in _variants(design):
        own, baseline = _pairs(design, arm)[0]
        # QK-Clip changes no step size, so one rate suits an optimizer with and without it.
        kinds = {cell.config.optimizer.kind.removesuffix("_clip") for cell in (own, baseline)}
        same_rates = all(rates[arm, rung] == rates[design.baseline, rung] for rung in design.rungs)
        if (RateRule in own.arm.rules) != (RateRule in baseline.arm.rules):
            yield f"Only one of {arm} and {design.baseline} has a rule under `rates`."
        elif RateRule not in own.arm.rules and same_rates and len(kinds) > 1:
            yield (
                f"{arm} and {design.baseline} use different optimizers at one learning rate, "
                "which may suit only one of them. Add `tuning`."
            )


def _edges(ledger: Ledger) -> Iterator[str]:
    for arm, search in ledger.searches.items():
        for rung, curves in search.curves.items():
            for setting, curve in curves.items():
                if curve.complete and curve.on_edge:
                    yield (
                        f"The best {setting.noun} of {arm} at {rung}, {curve.best:g}, is on the "
                        f"edge of its search. Raise tuning.widen, or move tuning.{setting.section}."
                    )
    for each in ledger.design.arms:
        for rule in each.rules.values():
            if rule.search and rule.search.on_edge:
                yield (
                    f"The {rule.noun} of {each.name} comes from a search whose best value was on "
                    "its edge. Search again, more widely."
                )


def _unmatched_flops(ledger: Ledger) -> Iterator[str]:
    design, cells = ledger.design, ledger.cells
    for arm in _variants(design):
        pairs = [(cells[arm, rung], cells[design.baseline, rung]) for rung in design.rungs]
        ratios = [
            own.flops(steps) / baseline.flops(baseline.stage_steps[budget])
            for own, baseline in pairs
            for budget, steps in own.stage_steps.items()
        ]
        worst = max(ratios, key=lambda ratio: abs(ratio - 1))
        if abs(worst - 1) > _FLOPS_TOLERANCE:
            yield (
                f"{arm} spends up to {abs(worst - 1):.0%} {'more' if worst > 1 else 'fewer'} FLOPs "
                f"than {design.baseline}, because steps are fixed or few."
            )


def _different_data(design: Design) -> Iterator[str]:
    """Arms may train on what they like, once they are scored on the same text."""
    is_common = COMMON in next(iter(design.cells.values())).sets
    if design.common and design.common.favours_baseline:
        yield (
            f"The arms share no text, so they are scored on that of {design.baseline}, which "
            "favours it. Name a neutral set under data.eval, and make it the `metric`."
        )
    for arm in _variants(design):
        pairs = _pairs(design, arm)
        if any(a.corpus.tokenizer.fingerprint != b.corpus.tokenizer.fingerprint for a, b in pairs):
            yield f"{arm} has another tokenizer, so arms are compared in bits per byte."
        elif not is_common and any(a.corpus.contents != b.corpus.contents for a, b in pairs):
            yield f"{arm} trains and is scored on other data than {design.baseline}."
        elif not is_common and any(_fingerprints(a) != _fingerprints(b) for a, b in pairs):
            yield f"{arm} trains on other data than {design.baseline} before its last stage."
        scored = [(a.stages[-1].config.train, b.stages[-1].config.train) for a, b in pairs]
        if any(a.seq_len != b.seq_len for a, b in scored):
            yield f"{arm} has another context length, which changes the loss by itself."
        elif not is_common and any(a.eval_tokens != b.eval_tokens for a, b in scored):
            yield f"{arm} is scored on another number of held-out tokens."


def _different_tasks(design: Design) -> Iterator[str]:
    for arm in _variants(design):
        own, baseline = (_examination(cell) for cell in _pairs(design, arm)[0])
        keys = sorted(key for key in own | baseline if own.get(key) != baseline.get(key))
        if own and baseline and keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            yield f"{arm} is evaluated differently: see {', '.join(keys[:3])}{more}."


def _examination(cell: Cell) -> dict[str, Any]:
    """The settings that decide which episodes it is scored on in the end, and how."""
    config = cell.stages[-1].config
    if not config.rl:
        return {}
    kept = {"environments", "correct_above", "eval_tasks", "eval_temperature"}
    settings = dict(leaves(config.rl.model_dump(mode="json", include=kept), "rl."))
    settings["data.held_out"] = config.data.held_out
    return {key: value for key, value in settings.items() if not key.endswith(".share")}


def _fingerprints(cell: Cell) -> set[str]:
    return {corpus.contents for corpus in cell.corpora}


def _different_software(ledger: Ledger) -> Iterator[str]:
    """Rungs may differ from each other, as when the largest needs other chips."""
    design = ledger.design
    records = [(run.cell, record) for run in ledger.endpoints if (record := ledger.record(run))]
    facts = [(cell, {"hardware": r.hardware, **r.versions}) for cell, r in records]
    names = list(dict.fromkeys(name for _, each in facts for name in each))
    places = grouped(facts, lambda pair: (pair[0].arm.name, pair[0].rung))
    for arm in _variants(design):
        found: dict[str, str] = {}
        for rung, name in itertools.product(design.rungs, names):
            ours, theirs = (
                sorted({each.get(name) or "unrecorded" for _, each in places.get((who, rung), ())})
                for who in (arm, design.baseline)
            )
            if ours and theirs and ours != theirs:
                found.setdefault(
                    name, f"{name} ({' and '.join(ours)} against {' and '.join(theirs)})"
                )
        if found:
            listed = ", ".join(found.values())
            yield f"{arm} ran on other software or hardware than {design.baseline}: {listed}."


def _unpaired_seeds(design: Design) -> Iterator[str]:
    for arm in _variants(design):
        pairs = [(set(a.seeds), set(b.seeds)) for a, b in _pairs(design, arm)]
        if any(not ours & theirs for ours, theirs in pairs):
            yield f"{arm} has other seeds than {design.baseline}, and so another data order."
        elif any(ours != theirs for ours, theirs in pairs):
            yield f"{arm} and {design.baseline} share only some seeds, so the rest are not paired."


def _identical_arms(ledger: Ledger) -> Iterator[str]:
    names: dict[str, set[str | None]] = {}
    for run in ledger.endpoints:
        names.setdefault(run.cell.arm.name, set()).add(run.name)
    baseline = ledger.design.baseline
    for arm in _variants(ledger.design):
        if names[arm] == names[baseline] and None not in names[arm]:
            yield (
                f"{arm} consists of the very runs of {baseline}. Check its overrides; for an A/A "
                "study, give it a `seed_offset`."
            )


def _repeated_data(ledger: Ledger) -> Iterator[str]:
    if repeating := [run for run in ledger.endpoints if run.epochs > 1]:
        worst = max(repeating, key=lambda run: run.epochs)
        yield (
            f"{len(repeating)} of {len(ledger.endpoints)} runs repeat their data, up to "
            f"{worst.epochs:.2f} passes ({worst.label}). Add text with --data."
        )


def _uncooled(design: Design) -> Iterator[str]:
    for arm in design.arms:
        ends = [own.stages[-1].config for own, _ in _pairs(design, arm.name)]
        if not all(config.rl or config.optimizer.schedule.cools_down for config in ends):
            yield f"{arm} ends at its peak learning rate, so its losses overstate the real ones."


def _lost_runs(ledger: Ledger, status: str) -> Iterator[str]:
    if lost := [run.label for run in ledger.endpoints if ledger.status(run) == status]:
        yield f"Left out of the fit because they {status}: {'; '.join(lost)}."
