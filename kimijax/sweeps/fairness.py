"""The fairness check: what differs between arms, and what would make their comparison unfair."""

import itertools
from collections.abc import Iterator
from typing import Any

from kimijax.config.base import Raw, leaves, spelled_out
from kimijax.display.formatting import abridged
from kimijax.evaluate.sets import COMMON
from kimijax.fit.observations import grouped
from kimijax.results.schema import Finding, Status
from kimijax.sweeps.grid import WARMUP_KEY, Design, GridPoint
from kimijax.sweeps.rules import LearningRateRule
from kimijax.sweeps.state import StudyState

_FLOPS_TOLERANCE = 0.02
_SET_BY_THE_STUDY = ("seed", "plugins", "train.steps", "optimizer.lr", WARMUP_KEY)
_FOR_SCORING = ("data.eval.", "data.also_held_out")


def config_differences(design: Design) -> dict[str, Raw]:
    """Return the settings in which each arm differs from the baseline, on the lowest rung."""
    found = {}
    for arm, pairs in _variants(design):
        own, baseline = map(_settings, pairs[0])
        # A setting that only one side has comes with a change of kind, which is listed.
        changed = [key for key in own if key in baseline and own[key] != baseline[key]]
        stated = {key for overrides in pairs[0][0].arm.overrides for key, _ in leaves(overrides)}
        changed += [key for key in own if key not in baseline and key in stated]
        found[arm] = {key: {"baseline": baseline.get(key), "arm": own[key]} for key in changed}
    return found


def _settings(point: GridPoint) -> dict[str, Any]:
    settings = leaves(spelled_out(point.config))
    own = ((key, value) for key, value in settings if not key.startswith(_FOR_SCORING))
    return {key: value for key, value in own if key not in _SET_BY_THE_STUDY}


def findings(state: StudyState) -> list[Finding]:
    """Return every reason to distrust the comparison. Most are known before anything runs."""
    design = state.design
    checks = {
        "unequal_tuning": itertools.chain(_unequal_search(state), _unequal_learning_rates(state)),
        "rate_on_edge": _edges(state),
        "unmatched_flops": _unmatched_flops(state),
        "different_data": _different_data(design),
        "different_tasks": _different_tasks(design),
        "different_software": _different_software(state),
        "unpaired_seeds": _unpaired_seeds(design),
        "identical_arms": _identical_arms(state),
        "repeated_data": _repeated_data(state),
        "uncooled": _uncooled(design),
        "diverged": _lost_runs(state, "diverged"),
        "failed": _lost_runs(state, "failed"),
    }
    return [Finding(kind=kind, message=each) for kind, found in checks.items() for each in found]


def _variants(design: Design) -> Iterator[tuple[str, list[tuple[GridPoint, GridPoint]]]]:
    """Yield each arm but the baseline, with its point and the baseline's at each rung."""
    points = design.points
    for arm in (arm.name for arm in design.arms[1:]):
        yield arm, [(points[arm, rung], points[design.baseline, rung]) for rung in design.rungs]


def _unequal_search(state: StudyState) -> Iterator[str]:
    failed = state.with_status("failed", state.runs)
    for arm, search in state.searches.items():
        if lost := sum(run.purpose == "tuning" and run.point.arm.name == arm for run in failed):
            yield f"{lost} of {arm}'s tuning runs failed, so its search is not the others' equal."
        if search.complete and not search.rules:
            yield f"No tuning run of {arm} finished, so it was not trained."


def _unequal_learning_rates(state: StudyState) -> Iterator[str]:
    design = state.design
    if LearningRateRule in design.study.searched:
        return
    lrs = {(run.point.arm.name, run.point.rung): run.lr for run in state.endpoints}
    for arm, [(own, baseline), *_] in _variants(design):
        # QK-Clip changes no step size, so one learning rate suits Muon with and without it.
        kinds = {point.config.optimizer.kind.removesuffix("_clip") for point in (own, baseline)}
        same_lrs = all(lrs[arm, rung] == lrs[design.baseline, rung] for rung in design.rungs)
        if (LearningRateRule in own.arm.rules) != (LearningRateRule in baseline.arm.rules):
            yield f"Only one of {arm} and {design.baseline} has a rule under `rates`."
        elif LearningRateRule not in own.arm.rules and same_lrs and len(kinds) > 1:
            yield (
                f"{arm} and {design.baseline} use different optimizers at one learning rate, "
                "which may suit only one of them. Add `tuning`."
            )


def _edges(state: StudyState) -> Iterator[str]:
    for arm, search in state.searches.items():
        for rung, curves in search.curves.items():
            for setting, curve in curves.items():
                if curve.complete and curve.on_edge:
                    yield (
                        f"The best {setting.noun} of {arm} at {rung}, {curve.best:g}, is on the "
                        f"edge of its search. Raise tuning.widen, or move tuning.{setting.section}."
                    )
    for each in state.design.arms:
        for rule in each.rules.values():
            if rule.search and rule.search.on_edge:
                yield (
                    f"The {rule.noun} of {each.name} comes from a search whose best value was on "
                    "its edge. Search again, more widely."
                )


def _unmatched_flops(state: StudyState) -> Iterator[str]:
    design, points = state.design, state.points
    for arm, _ in _variants(design):
        pairs = [(points[arm, rung], points[design.baseline, rung]) for rung in design.rungs]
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
    """Flag differences in scoring. Arms may train on any data, if they are scored on the same."""
    is_common = COMMON in next(iter(design.points.values())).sets
    if design.common and design.common.favours_baseline:
        yield (
            f"The arms share no text, so they are scored on that of {design.baseline}, which "
            "favours it. Name a neutral set under data.eval, and make it the `metric`."
        )
    for arm, pairs in _variants(design):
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
    for arm, pairs in _variants(design):
        own, baseline = map(_rl_evaluation, pairs[0])
        keys = sorted(key for key in own | baseline if own.get(key) != baseline.get(key))
        if own and baseline and keys:
            yield f"{arm} is evaluated differently: see {abridged(keys, 3)}."


def _rl_evaluation(point: GridPoint) -> dict[str, Any]:
    """Return the settings that decide which episodes a point is scored on in the end, and how."""
    config = point.stages[-1].config
    if not config.rl:
        return {}
    kept = {"environments", "correct_above", "eval_tasks", "eval_temperature"}
    settings = dict(leaves(config.rl.model_dump(mode="json", include=kept), "rl."))
    settings["data.held_out"] = config.data.held_out
    return {key: value for key, value in settings.items() if not key.endswith(".share")}


def _fingerprints(point: GridPoint) -> set[str]:
    return {corpus.contents for corpus in point.corpora}


def _different_software(state: StudyState) -> Iterator[str]:
    """Flag arms that differ within a rung. Rungs may differ, since large ones need other chips."""
    design = state.design
    records = [(run.point, record) for run in state.endpoints if (record := state.record(run))]
    facts = [(point, {"hardware": r.hardware, **r.versions}) for point, r in records]
    names = list(dict.fromkeys(name for _, each in facts for name in each))
    places = grouped(facts, lambda pair: (pair[0].arm.name, pair[0].rung))
    for arm, _ in _variants(design):
        found: dict[str, str] = {}
        for rung, name in itertools.product(design.rungs, names):
            ours, theirs = (
                sorted({each.get(name) or "unrecorded" for _, each in places.get((who, rung), ())})
                for who in (arm, design.baseline)
            )
            if ours and theirs and ours != theirs:
                versions = " against ".join(map(" and ".join, (ours, theirs)))
                found.setdefault(name, f"{name} ({versions})")
        if found:
            listed = ", ".join(found.values())
            yield f"{arm} ran on other software or hardware than {design.baseline}: {listed}."


def _unpaired_seeds(design: Design) -> Iterator[str]:
    for arm, points in _variants(design):
        pairs = [(set(a.seeds), set(b.seeds)) for a, b in points]
        if any(not ours & theirs for ours, theirs in pairs):
            yield f"{arm} has other seeds than {design.baseline}, and so another data order."
        elif any(ours != theirs for ours, theirs in pairs):
            yield f"{arm} and {design.baseline} share only some seeds, so the rest are not paired."


def _identical_arms(state: StudyState) -> Iterator[str]:
    names: dict[str, set[str | None]] = {}
    for run in state.endpoints:
        names.setdefault(run.point.arm.name, set()).add(run.name)
    baseline = state.design.baseline
    for arm, _ in _variants(state.design):
        if names[arm] == names[baseline] and None not in names[arm]:
            yield (
                f"{arm} consists of the very runs of {baseline}. Check its overrides; for an A/A "
                "study, give it a `seed_offset`."
            )


def _repeated_data(state: StudyState) -> Iterator[str]:
    if repeating := [run for run in state.endpoints if run.epochs > 1]:
        worst = max(repeating, key=lambda run: run.epochs)
        yield (
            f"{len(repeating)} of {len(state.endpoints)} runs repeat their data, up to "
            f"{worst.epochs:.2f} passes ({worst.label}). Add text with --data."
        )


def _uncooled(design: Design) -> Iterator[str]:
    for arm in design.arms:
        ends = [design.points[arm.name, rung].stages[-1].config for rung in design.rungs]
        if not all(config.rl or config.optimizer.schedule.cools_down for config in ends):
            yield f"{arm} ends at its peak learning rate, so its losses overstate the real ones."


def _lost_runs(state: StudyState, status: Status) -> Iterator[str]:
    if lost := [run.label for run in state.with_status(status, state.endpoints)]:
        yield f"Left out of the fit because they {status}: {'; '.join(lost)}."
