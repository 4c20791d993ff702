"""Each arm at each rung: its config, its size, and the steps that match the baseline's FLOPs."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kimijax.config import Raw, leaves, load_plugins, merge, read_config, validate
from kimijax.data import Corpus, open_corpus
from kimijax.errors import UserError
from kimijax.files import read_text
from kimijax.sweeps.arms import Arm, expand_arms
from kimijax.sweeps.plugins import without_unused_plugins
from kimijax.sweeps.study import Rung, Study
from kimijax.train import RunConfig, plan

WARMUP_KEY = "optimizer.schedule.warmup_steps"


@dataclass(frozen=True, eq=False)
class Cell:
    """One arm at one rung. Its runs differ in seed, steps and learning rate alone."""

    arm: Arm
    rung: str
    config: RunConfig
    corpus: Corpus
    plugin_code: tuple[str, ...]
    """As it was at the start, so that editing a plugin cannot change a running study."""
    params: int
    """Active parameters."""
    params_total: int
    flops_per_token: float
    seeds: tuple[int, ...]
    steps: dict[str, int] = dataclasses.field(default_factory=dict)
    """By budget, in the order of the study file."""

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.train.seq_len

    @property
    def flops_per_step(self) -> float:
        return self.flops_per_token * self.tokens_per_step

    @property
    def fewest_devices(self) -> int:
        """What the sizes that its mesh states call for."""
        return math.prod(size or 1 for size in self.config.mesh.to_raw().values())

    @property
    def first_budget(self) -> str:
        """The one that warm-up and tuning go by, so that later ones can be added freely."""
        return next(iter(self.steps))


class Design:
    """A study with every config built and checked. Its corpora are ready in the cache."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.arms = expand_arms(study)
        self.baseline = self.arms[0].name
        self._base = _load_base(study)
        self._open_corpus = functools.cache(open_corpus)

        configs = {
            (arm.name, index): self._configure(arm, rung, index)
            for arm in self.arms
            for index, rung in enumerate(study.rungs)
        }
        names = _name_rungs(
            study.rungs, [configs[self.baseline, i] for i in range(len(study.rungs))]
        )
        rows = []
        for index, (rung, name) in enumerate(zip(study.rungs, names, strict=True)):
            cells = [self._measure(arm, rung, name, configs[arm.name, index]) for arm in self.arms]
            budgets = self._budgets(rung, baseline=cells[0])
            rows.append([self._match(cell, rung, budgets) for cell in cells])
        rows.sort(key=lambda cells: cells[0].params)

        self.cells = {(cell.arm.name, cell.rung): cell for cells in rows for cell in cells}
        self.rungs = [cells[0].rung for cells in rows]
        """From the smallest to the largest."""
        self.held_out = self.rungs[-1] if study.hold_out else None
        searchable = [rung for rung in self.rungs if rung != self.held_out]
        self.tuned_rungs = searchable[: study.tuning.rungs] if study.tuning else []

    def _configure(self, arm: Arm, rung: Rung, index: int) -> RunConfig:
        with blame(f"arm {arm.name}"):
            config = self._base
            for overrides in arm.overrides:
                config = config.override(overrides)
        with blame(f"arm {arm.name}, rungs.{index}"):
            _refuse_clashes(arm, rung)
            if rung.width or rung.layers:
                model = config.model.resized(rung.width or config.model.width, rung.layers)
                config = validate(RunConfig, {**config.to_raw(), "model": model.to_raw()})
            config = config.override(rung.overrides).override(self.study.overrides)
            return without_unused_plugins(config)

    def _measure(self, arm: Arm, rung: Rung, name: str, config: RunConfig) -> Cell:
        with blame(f"arm {arm.name}, rung {name}"):
            corpus = self._open_corpus(config.data_for_init())
            config = config.fitted_to(corpus.tokenizer)
            size = plan(config)
        seeds = arm.seeds or rung.seeds or self.study.seeds
        return Cell(
            arm,
            name,
            config,
            corpus,
            tuple(read_text(Path(plugin)) for plugin in config.plugins),
            size.params_active,
            size.params_total,
            size.flops_per_token,
            tuple(seed + arm.seed_offset for seed in seeds),
        )

    def _budgets(self, rung: Rung, baseline: Cell) -> dict[str, float]:
        """The FLOPs that the baseline spends, in whole steps, on each budget."""
        per_token = baseline.flops_per_token
        if self.study.flops:
            asked = {f"{flops:g} FLOPs": flops for flops in self.study.flops}
        elif rung.tokens:
            asked = {f"{tokens:g} tokens": tokens * per_token for tokens in rung.tokens}
        else:
            asked = {
                f"{ratio:g} tokens/param": ratio * baseline.params * per_token
                for ratio in self.study.tokens_per_param
            }
        return {
            name: _whole_steps(flops, baseline) * baseline.flops_per_step
            for name, flops in asked.items()
        }

    def _match(self, cell: Cell, rung: Rung, budgets: dict[str, float]) -> Cell:
        steps = {name: _whole_steps(flops, cell) for name, flops in budgets.items()}
        if "train.steps" in _keys(self.study.overrides):
            steps = {f"{cell.config.train.steps} steps": cell.config.train.steps}
        first = next(iter(steps.values()))
        changes: Raw = {"train.steps": first}
        stated = _keys(self.study.base, *cell.arm.overrides, rung.overrides, self.study.overrides)
        if WARMUP_KEY not in stated:
            changes[WARMUP_KEY] = round(self.study.warmup * first)
        with blame(f"arm {cell.arm.name}, rung {cell.rung}"):
            if len(set(steps.values())) < len(steps):
                raise UserError(
                    f"two budgets round to the same number of steps ({steps}). "
                    "Spread them out, or lower train.batch_size."
                )
            config = cell.config.override(changes)
            for count in steps.values():
                config.override({"train.steps": count})
        return dataclasses.replace(cell, config=config, steps=steps)


def _whole_steps(flops: float, cell: Cell) -> int:
    return max(1, round(flops / cell.flops_per_step))


def _load_base(study: Study) -> RunConfig:
    overrides = dict(study.base)
    parent = overrides.pop("extends", None)
    with blame("base"):
        raw = merge(read_config(parent) if parent else {}, overrides)
        raw["plugins"] = list(dict.fromkeys([*(raw.get("plugins") or ()), *study.plugins]))
        load_plugins(raw["plugins"])
        return validate(RunConfig, raw)


def _keys(*overrides: Raw) -> set[str]:
    return {key for raw in overrides for key, _ in leaves(raw)}


def _refuse_clashes(arm: Arm, rung: Rung) -> None:
    """One of two settings would be dropped without a word."""
    arm_keys, rung_keys = _keys(*arm.overrides), _keys(rung.overrides)
    if "train.steps" in arm_keys | rung_keys:
        raise UserError(
            "train.steps follows from the budget. Set `tokens_per_param`, or `tokens` on a rung."
        )
    if "seed" in arm_keys:
        raise UserError("`seed` cannot differ between arms this way. List `seeds` instead.")
    if "plugins" in arm_keys | rung_keys:
        raise UserError("`plugins` belongs at the top of the study. Move it there.")
    dial = {"model.width": rung.width, "model.layers": rung.layers}
    for key in sorted(arm_keys & (rung_keys | {key for key, value in dial.items() if value})):
        raise UserError(f"the arm and the rung both set {key}. Remove it from one of them.")


def _name_rungs(rungs: tuple[Rung, ...], configs: list[RunConfig]) -> list[str]:
    for (i, one), (j, other) in itertools.combinations(enumerate(configs), 2):
        if one.model == other.model:
            raise UserError(
                f"rungs.{i} and rungs.{j} are the same model. Give each its own size; for "
                "several budgets at one size, list them under `tokens_per_param`."
            )
    names = [
        rung.name or f"{config.model.width}x{config.model.layers}"
        for rung, config in zip(rungs, configs, strict=True)
    ]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"rungs: two are called {name}. Give each its own `name`.")
    return names


@contextlib.contextmanager
def blame(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
