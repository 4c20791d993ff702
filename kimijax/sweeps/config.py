"""The config of a study, as its YAML file states it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, SerializeAsAny

from kimijax.config.base import Config, Raw, is_off, leaves, merge, validate
from kimijax.config.loading import locate, pinned, read_config
from kimijax.errors import Limit, UserError, error_context, suggest
from kimijax.launch.base import LaunchConfig
from kimijax.launch.local import LocalConfig
from kimijax.launch.slurm import submit  # noqa: F401 (it registers the kind `slurm`)
from kimijax.runs.config import RunConfig, is_study
from kimijax.runs.stage_config import as_overrides
from kimijax.storage.files import is_url
from kimijax.sweeps.rules import SETTINGS, BatchRule, DecayRule, LearningRateRule, Setting

SEEDS = Limit("Seeds in a study", 1000, "To name one seed, write it in brackets: seeds: [N].")
RUNS = Limit("Runs in a study, without tuning", 20_000, "Shrink its grid, or split it in several.")

_T = TypeVar("_T")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _without_repeats(values: tuple[_T, ...]) -> tuple[_T, ...]:
    if not values or len(set(values)) < len(values):
        raise ValueError(f"got {list(values)}. List one value or more, each once.")
    return values


def _as_rungs(value: Any) -> Any:
    return [{"width": rung} if _is_count(rung) else rung for rung in _as_list(value)]


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and value.isdecimal())


def _count_from_zero(value: Any) -> Any:
    if _is_count(value):
        count = pydantic.TypeAdapter(int).validate_python(value)
        if count > SEEDS.most:
            raise ValueError(str(SEEDS.refusal(f"{count} is taken as a count")))
        return list(range(count))
    return value


_DISTINCT = pydantic.AfterValidator(_without_repeats)
Amounts = Annotated[tuple[PositiveFloat, ...], pydantic.BeforeValidator(_as_list), _DISTINCT]
Seeds = Annotated[tuple[NonNegativeInt, ...], pydantic.BeforeValidator(_count_from_zero), _DISTINCT]


class WithOverrides(Config):
    """A section whose keys of a run config, such as `model.layers`, are overrides."""

    overrides: Raw = Field(default_factory=dict)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _gather_overrides(cls, raw: Any, handler: Any) -> Any:
        if raw is None:
            raw = {}
        if not isinstance(raw, Mapping):
            return handler(raw)
        own = merge({}, raw)
        run_keys = RunConfig.model_fields.keys() - cls.model_fields.keys()
        for key in own.keys() - run_keys - cls.model_fields.keys():
            known = (run_keys | cls.model_fields.keys()) - {"overrides", "seed"}
            advice = suggest(key, known)
            if cls in (ArmSpec, WithOverrides) and isinstance(own[key], Mapping | None):
                advice += " If it ends a name: a name cannot hold a dot, so write _ in its place."
            raise ValueError(f"unknown key {key!r}. {advice}")
        gathered = {key: own.pop(key) for key in list(own) if key in run_keys}
        if not isinstance(stated := own.get("overrides") or {}, Mapping):
            raise ValueError("`overrides` holds settings, such as {model.layers: 2}.")
        overrides = as_overrides(merge(stated, gathered))
        if "seed" in overrides:
            raise ValueError("`seed` cannot be set here. List `seeds` instead.")
        return handler({**own, "overrides": overrides})


class ArmSpec(WithOverrides):
    seeds: Seeds | None = None
    seed_offset: NonNegativeInt = 0


class Rung(WithOverrides):
    """A rung is one model size. `width` and `layers` scale the model, and overrides do the rest."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    name: str | None = None
    width: PositiveInt | None = None
    layers: PositiveInt | None = None
    tokens: Amounts | None = None
    seeds: Seeds | None = None


Rungs = Annotated[tuple[Rung, ...], pydantic.BeforeValidator(_as_rungs), Field(min_length=1)]


class Tuning(Config):
    """The hyperparameter search that every arm gets, on its lowest `rungs`."""

    rates: Amounts | None = None
    batch_sizes: tuple[PositiveInt, ...] | None = None
    weight_decays: Amounts | None = None
    rungs: PositiveInt | Literal["all"] = 2
    widen: NonNegativeInt = 3

    @pydantic.field_validator("rungs", mode="before")
    @classmethod
    def _check_count(cls, raw: Any) -> Any:
        if raw != "all" and not (isinstance(raw, int) and raw > 0):
            raise ValueError(f"got {raw!r}. Give how many of the lowest rungs to search, or all.")
        return raw

    @property
    def grids(self) -> dict[Setting, list[float]]:
        """The values to start from, for each setting that is searched."""
        listed = {setting: getattr(self, setting.section) for setting in SETTINGS}
        return {s: sorted(set(map(s.rounded, own))) for s, own in listed.items() if own is not None}

    @pydantic.model_validator(mode="after")
    def _check_grids(self) -> Self:
        if not self.grids:
            raise ValueError("there is nothing to search. List rates, such as [0.002, 0.004].")
        for setting, grid in self.grids.items():
            if len(grid) < 2:
                raise ValueError(f"a search needs two {setting.section} or more. Add one.")
        return self


class Study(WithOverrides):
    """A study crosses arms, rungs, budgets and seeds. Its own overrides apply last."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    name: str
    notes: str = ""
    plugins: tuple[str, ...] = ()
    base: Annotated[Raw, pydantic.BeforeValidator(as_overrides)] = Field(default_factory=dict)
    arms: dict[str, ArmSpec] = Field(default_factory=dict)
    changes: dict[str, WithOverrides] = Field(default_factory=dict)
    grid: dict[str, tuple[Any, ...]] = Field(default_factory=dict)
    baseline: str | None = None
    rungs: Rungs = (Rung(),)
    hold_out: bool = False
    tokens_per_param: Amounts = (20.0,)
    flops: Amounts | None = None
    seeds: Seeds = (0,)
    warmup: float = Field(0.05, ge=0, lt=1)
    tuning: Tuning | None = None
    rates: dict[str, LearningRateRule] = Field(default_factory=dict)
    batch_sizes: dict[str, BatchRule] = Field(default_factory=dict)
    weight_decays: dict[str, DecayRule] = Field(default_factory=dict)
    metric: str | None = None
    workers: PositiveInt | None = None
    launch: SerializeAsAny[LaunchConfig] = LocalConfig()

    @pydantic.field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode()) > 255:
            raise ValueError(
                f"{name[:80]!r} cannot be the name of a folder in runs/. Choose a short one with "
                "no slash; --out puts a study elsewhere."
            )
        return name

    @pydantic.field_validator("arms", "changes", mode="before")
    @classmethod
    def _drop_switched_off(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw if raw and not is_off(raw) else {}
        return {name: spec for name, spec in raw.items() if not is_off(spec)}

    @pydantic.field_validator("grid", mode="before")
    @classmethod
    def _dot_the_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw or {}
        grid = dict(leaves(raw))
        for key, values in grid.items():
            if not isinstance(values, list | tuple) or not values:
                raise ValueError(f"{key} needs a list of values, such as [0.0, 0.1].")
        return grid

    @pydantic.field_validator(*(setting.section for setting in SETTINGS), mode="before")
    @classmethod
    def _name_the_arms(cls, raw: Any, info: pydantic.ValidationInfo) -> Any:
        """Accept a bare value, and rejoin names like `weight_decay=0.1`, split at their dots."""
        if not isinstance(raw, Mapping):
            return raw or {}
        [field] = (setting.field() for setting in SETTINGS if setting.section == info.field_name)
        rules: dict[str, Raw] = {}
        for path, value in leaves(raw):
            arm, _, key = path.rpartition(".")
            if arm.endswith(".search"):
                arm, key = arm.removesuffix(".search"), f"search.{key}"
            elif not arm or (key[:1].isdigit() and "=" in arm):
                arm, key = path, field
            rules[arm] = merge(rules.get(arm, {}), {key: False if is_off(value) else value})
        off = {field: None}, {field: False}
        return {arm: rule for arm, rule in rules.items() if rule not in off}

    @property
    def searched(self) -> list[Setting]:
        return list(self.tuning.grids) if self.tuning else []

    def _count_runs(self) -> int:
        from_changes = 2 * len(self.changes) + 2 if self.changes else 0
        arms = max(len(self.arms) + from_changes, 1) * math.prod(map(len, self.grid.values()))
        seeds = max((len(arm.seeds or ()) for arm in self.arms.values()), default=0)
        return arms * sum(
            max(seeds, len(rung.seeds or self.seeds))
            * len(self.flops or rung.tokens or self.tokens_per_param)
            for rung in self.rungs
        )

    def sets(self, setting: Setting) -> bool:
        """Return whether the study gives this setting to every run, outright or in its grid."""
        return setting.key in {*dict(leaves(self.overrides)), *self.grid}

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if (runs := self._count_runs()) > RUNS.most:
            raise ValueError(str(RUNS.refusal(f"it has up to {runs:,} runs")))
        for setting in self.searched:
            if self.sets(setting):
                raise ValueError(f"{setting.key} is set, but `tuning` searches it. Remove one.")
        if self.hold_out and len(self.rungs) < 4:
            raise ValueError("hold_out needs three rungs below the top. Add rungs, or remove it.")
        if self.hold_out and self.flops:
            raise ValueError("hold_out: an IsoFLOP study has no top rung in compute. Remove it.")
        if self.flops and any(rung.tokens for rung in self.rungs):
            raise ValueError("`flops` and a rung's `tokens` both set the budget. Remove one.")
        return self


class Cluster(Config):
    """A cluster file says where runs are trained, for use with any study."""

    launch: SerializeAsAny[LaunchConfig]
    workers: PositiveInt | None = None


def load_study(
    name: str | Path, overrides: Mapping[str, Any] | None = None, cluster: str | Path | None = None
) -> Study:
    """Read a preset or a YAML file. Overrides may name the study's keys or a run's.

    A cluster file replaces the study's `launch` and `workers`, and the overrides come after it.
    """
    path = locate(name)
    raw = read_config(name)
    if not is_study(raw):
        raise UserError(
            f"{name} describes one run, not a study. Use `kimijax train`, or make it the `base` "
            "of a file with `arms` and `rungs`."
        )
    if cluster:
        if not Path(cluster).expanduser().is_file():
            raise UserError(f"--cluster {cluster}: no such file. Copy one from configs/clusters/.")
        raw |= validate(Cluster, read_config(cluster), cluster).to_raw()
    raw["rungs"] = _as_rungs(raw.get("rungs") or [{}])
    with error_context(name):
        raw = _pin_paths(merge(_pin_paths(raw, path.parent), overrides or {}), Path())
    if "seed" in raw:
        raw["seeds"] = [raw.pop("seed")]
    if isinstance(raw.get("arms"), Mapping):
        off = [arm for arm, spec in raw["arms"].items() if is_off(spec)]
        ruled = [s.section for s in SETTINGS if isinstance(raw.get(s.section), Mapping)]
        raw = merge(raw, {f"{section}.{arm}": False for section in ruled for arm in off})
    # A key left empty, or set to null, goes back to its default.
    stated = {k: v for k, v in raw.items() if v is not None or k not in Study.model_fields}
    return validate(Study, {"name": path.stem, **stated}, name)


def _pin_paths(raw: Any, near: Path) -> Any:
    """Make `base`, `plugins` and `init` absolute, since the runs' configs are stored elsewhere."""
    if isinstance(raw, list):
        return [_pin_paths(item, near) for item in raw]
    if not isinstance(raw, Mapping):
        return raw
    changed = {key: _pin_paths(value, near) for key, value in raw.items()}
    if isinstance(raw.get("init"), str) and not is_url(raw["init"]):
        changed["init"] = pinned(raw["init"], near)
    if "plugins" in raw:
        changed["plugins"] = [pinned(file, near) for file in _as_list(raw["plugins"] or [])]
    if "base" in raw and "rungs" in raw:
        changed["base"] = _pin_base(changed["base"], near)
    return changed


def _pin_base(base: Any, near: Path) -> Any:
    if isinstance(base, str):
        base = {"extends": base}
    if not isinstance(base, Mapping):
        return base or {}
    base = dict(base)
    if "kind" in base:  # `merge` takes a bare name for a kind when keys are laid over it
        base.setdefault("extends", base.pop("kind"))
    if "extends" in base:
        with error_context("base"):
            base["extends"] = str(locate(str(base["extends"]), near).resolve())
    return base
