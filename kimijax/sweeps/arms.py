"""The arms of a study (listed, generated from changes, or from a grid), and their plugins."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kimijax.config.base import Component, Raw, leaves, merge, parts
from kimijax.config.plugins import Plugin, plugin_at
from kimijax.errors import UserError, suggest
from kimijax.runs.config import RunConfig
from kimijax.sweeps.config import Study
from kimijax.sweeps.rules import SETTINGS, Rule, Setting


@dataclass(frozen=True)
class Arm:
    """An arm is one variant of a study. Its `overrides` are laid over the base config in order.

    Attributes:
        changes: which of the study's `changes` it has, if it was generated from them.
        rules: the rules for its hyperparameters that were given beforehand.
    """

    name: str
    overrides: tuple[Raw, ...] = ()
    seeds: tuple[int, ...] | None = None
    seed_offset: int = 0
    changes: frozenset[str] | None = None
    rules: dict[Setting, Rule] = dataclasses.field(default_factory=dict)


def expand_arms(study: Study) -> list[Arm]:
    """Return every arm of the study, the baseline first."""
    listed = [
        Arm(name, (spec.overrides,), spec.seeds, spec.seed_offset)
        for name, spec in study.arms.items()
    ]
    plain = [*_from_changes(study), *listed] or [Arm("" if study.grid else "baseline")]
    families = {arm.name: list(_across_grid(arm, study.grid)) for arm in plain}
    arms = [_with_rules(arm, parent, study) for parent in plain for arm in families[parent.name]]
    names = [arm.name for arm in arms]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise UserError(f"arms: two arms are named {name!r}. Rename an arm or a change.")
    for section in (setting.section for setting in SETTINGS):
        for name in getattr(study, section).keys() - {*names, *families}:
            raise UserError(f"{section}: there is no arm {name!r}. {suggest(name, names)}")

    baseline = study.baseline or names[0]
    if baseline in families:
        baseline = families[baseline][0].name
    if baseline not in names:
        raise UserError(f"baseline: there is no arm {baseline!r}. {suggest(baseline, names)}")
    return sorted(arms, key=lambda arm: arm.name != baseline)


def _with_rules(arm: Arm, parent: Arm, study: Study) -> Arm:
    """Give an arm its rules. One from a grid takes its parent's, unless it has its own."""
    rules = {}
    for setting in SETTINGS:
        given = getattr(study, setting.section)
        rule = given.get(arm.name) or given.get(parent.name)
        if not rule or setting in study.searched or study.sets(setting):
            continue
        if any(setting.key in dict(leaves(overrides)) for overrides in arm.overrides):
            raise UserError(
                f"arm {arm.name}: `{setting.section}` and {setting.key} both set its "
                f"{setting.noun}. Remove one."
            )
        rules[setting] = rule
    return dataclasses.replace(arm, rules=rules)


def _from_changes(study: Study) -> list[Arm]:
    """Return arms with no change, each alone, all together, and all but each, without repeats."""
    if not study.changes:
        return []
    everything = frozenset(study.changes)
    candidates: list[tuple[str, frozenset[str]]] = [("baseline", frozenset())]
    candidates += [(name, frozenset([name])) for name in study.changes]
    candidates += [("all", everything)]
    candidates += [(f"no_{name}", everything - {name}) for name in study.changes]
    arms: dict[frozenset[str], Arm] = {}
    for name, chosen in candidates:
        overrides = [change.overrides for key, change in study.changes.items() if key in chosen]
        arms.setdefault(chosen, Arm(name, tuple(overrides), changes=chosen))
    return list(arms.values())


def _across_grid(arm: Arm, grid: dict[str, tuple[Any, ...]]) -> Iterator[Arm]:
    for index, values in enumerate(itertools.product(*grid.values())):
        point = dict(zip(grid, values, strict=True))
        labels = [f"{_short(key, grid)}={_label(value)}" for key, value in point.items()]
        yield dataclasses.replace(
            arm,
            name=" ".join([arm.name, *labels]).strip(),
            overrides=(*arm.overrides, merge({}, point)),
            changes=arm.changes if index == 0 else None,
        )


def _short(key: str, grid: dict[str, Any]) -> str:
    """Return the end of a dotted key, unless that alone would be ambiguous."""
    last = key.rpartition(".")[2]
    shared = sum(other.rpartition(".")[2] == last for other in grid) > 1
    return key if shared or last == "kind" or last.isdigit() else last


def _label(value: Any) -> str:
    if isinstance(value, dict):
        value = list(value.values())
    return "+".join(map(_label, value)) if isinstance(value, list | tuple) else str(value)


def without_unused_plugins(config: RunConfig) -> RunConfig:
    """Drop each plugin whose kinds the config does not use, so that editing it redoes no run."""
    plugins = {file: plugin_at(file) for file in config.plugins}
    if not plugins:
        return config
    # Classes are matched by name, since a plugin that is also imported defines each twice.
    in_use = parts([config, config.stage_configs()])
    used = {cls.__qualname__ for part in in_use for cls in type(part).__mro__}
    used_from_modules = used.difference(*(_classes(each.module) for each in plugins.values()))

    def is_needed(plugin: Plugin) -> bool:
        own = _classes(plugin.module)
        return not own or bool(own & used or _classes(plugin.package) & used_from_modules)

    return config.override({"plugins": [file for file in plugins if is_needed(plugins[file])]})


def _classes(module: str, base: type[Component] = Component) -> set[str]:
    """Return the names of the subclasses of `base` that a module or package defines."""
    children = base.__subclasses__()
    own = {cls.__qualname__ for cls in children if cls.__module__.startswith(module)}
    return own.union(*(_classes(module, child) for child in children))
