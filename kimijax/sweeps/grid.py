"""Each arm at each rung: its config, its size, and the steps that match the baseline's FLOPs."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kimijax.config.base import Raw, leaves, parts, validate
from kimijax.config.plugins import Plugin, load_plugins, plugin_at
from kimijax.data import CommonText, Corpus, open_corpus
from kimijax.data.config import texts_of
from kimijax.errors import DamagedError, UserError
from kimijax.evaluate.sets import EvalSets, eval_sets, on_one_yardstick
from kimijax.plan.counts import plan
from kimijax.runs.config import RunConfig, read_settings
from kimijax.runs.corpora import fingerprint, open_corpora
from kimijax.runs.folder import RunFolder
from kimijax.runs.inherited import FIRST_SPLIT, KEEPS_FIRST_SPLIT, first_split_fingerprints
from kimijax.runs.inputs import Inputs, read_inputs, weights_among, weights_named
from kimijax.runs.stage_config import in_every_stage, laid_over, share_out
from kimijax.runs.stages import Stage, stages_of
from kimijax.sweeps.arms import Arm, expand_arms
from kimijax.sweeps.config import Rung, Study
from kimijax.sweeps.plugins import without_unused_plugins
from kimijax.sweeps.rules import BatchRule, RateRule
from kimijax.sweeps.tuning import Point

logger = logging.getLogger(__name__)

WARMUP_KEY = "optimizer.schedule.warmup_steps"
_SEED = "{seed}"
_FEWEST_STEPS = 10


def with_seed(config: RunConfig, seed: int) -> RunConfig:
    """With the seed in place of `{seed}`, in paths such as `init`."""
    settings = json.dumps(config.to_raw())
    if _SEED not in settings:
        return config
    return validate(RunConfig, json.loads(settings.replace(_SEED, str(seed))))


@dataclass(frozen=True, eq=False)
class Cell:
    """One arm at one rung. Its runs differ in seed, steps and learning rate alone."""

    arm: Arm
    rung: str
    config: RunConfig
    corpora: list[Corpus]
    """One for each stage."""
    sets: EvalSets
    plugins: tuple[Plugin, ...]
    """As they were at the start, so that editing a plugin cannot change a running study."""
    params: int
    """Active parameters."""
    params_total: int
    seeds: tuple[int, ...]
    inputs: dict[int, Inputs]
    """By seed."""
    home: Path | None
    """The folder of its runs."""
    stage_steps: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """By budget, in the order of the study file."""

    @functools.cached_property
    def steps(self) -> dict[str, int]:
        return {budget: sum(steps) for budget, steps in self.stage_steps.items()}

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.config)

    @property
    def shares(self) -> list[int]:
        """The stages' steps as the config states them."""
        return [stage.steps for stage in self.config.stages.values()] or [1]

    @property
    def corpus(self) -> Corpus:
        """The one that its runs are scored on in the end."""
        return self.corpora[-1]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.corpora)

    def tokens(self, stage_steps: Sequence[int]) -> list[int]:
        return [n * s.tokens_per_step for n, s in zip(stage_steps, self.stages, strict=True)]

    def flops(self, stage_steps: Sequence[int]) -> float:
        return sum(n * cost for n, cost in zip(stage_steps, self.step_costs, strict=True))

    @functools.cached_property
    def step_costs(self) -> list[float]:
        return [stage.flops_per_token * stage.tokens_per_step for stage in self.stages]

    @property
    def flops_per_token(self) -> float:
        """The mean over its stages, as is `flops_per_step`."""
        return self.flops(self.shares) / sum(self.tokens(self.shares))

    @property
    def flops_per_step(self) -> float:
        return self.flops(self.shares) / sum(self.shares)

    @property
    def fewest_devices(self) -> int:
        """What the sizes that its meshes state call for."""
        meshes = (stage.config.mesh.to_raw().values() for stage in self.stages)
        return max(math.prod(size or 1 for size in mesh) for mesh in meshes)

    def lasting(self, stage_steps: Sequence[int]) -> Raw:
        """The changes to its config that give a run these steps."""
        named = zip(self.config.stages, stage_steps, strict=False)
        return {"train.steps": sum(stage_steps)} | {f"stages.{name}.steps": n for name, n in named}

    @property
    def first_budget(self) -> str:
        """The one that warm-up and tuning go by, so that later ones can be added freely."""
        return next(iter(self.steps))


class Design:
    """A study with every config built and checked. Its corpora are ready in the cache."""

    def __init__(self, study: Study, folder: Path | None = None) -> None:
        self.study, self._folder = study, folder
        self.known_weights: Inputs = {}
        """What each path last held, so that finished runs outlive the weights behind them."""
        with contextlib.suppress(DamagedError):
            self.known_weights |= (folder and read_inputs(folder)) or {}
        self.arms = expand_arms(study)
        self.baseline = self.arms[0].name
        self._base = _load_base(study)
        self._open_corpus = functools.cache(open_corpus)

        configs = {
            (arm.name, index): self._configure(arm, rung, index)
            for arm in self.arms
            for index, rung in enumerate(study.rungs)
        }
        if folder and self._began_with_first_split(folder, configs.values()):
            logger.info(KEEPS_FIRST_SPLIT, folder)
            configs = {key: config.override(FIRST_SPLIT) for key, config in configs.items()}
        self.has_rl = any(s.config.rl for config in configs.values() for s in stages_of(config))
        if self.has_rl:
            _refuse_what_goes_by_loss(study)
        scorings = {(index, _scoring(config)) for (_, index), config in configs.items()}
        self.unlike = len(scorings) > len(study.rungs) and not self.has_rl
        """Whether the arms' own held-out losses are not measured alike."""
        self.common: CommonText | None = None
        if self.unlike or any(config.data.eval for config in configs.values()):
            shared, self.common = on_one_yardstick(list(configs.values()), common=self.unlike)
            configs = dict(zip(configs, shared, strict=True))
        names = _name_rungs(
            study.rungs, [configs[self.baseline, i] for i in range(len(study.rungs))]
        )
        self._rungs = dict(zip(names, study.rungs, strict=True))
        self._tuned = functools.cache(self._with_settings)
        rows = []
        for index, (rung, name) in enumerate(zip(study.rungs, names, strict=True)):
            cells = [self._measure(arm, rung, name, configs[arm.name, index]) for arm in self.arms]
            budgets = self._budgets(rung, baseline=cells[0])
            rows.append([self._match(cell, cells[0], rung, budgets) for cell in cells])
        rows.sort(key=lambda cells: cells[0].params)

        self.cells = {(cell.arm.name, cell.rung): cell for cells in rows for cell in cells}
        self.rungs = [cells[0].rung for cells in rows]
        """From the smallest to the largest."""
        self.held_out = self.rungs[-1] if study.hold_out else None
        searchable = [rung for rung in self.rungs if rung != self.held_out]
        count = study.tuning.rungs if study.tuning else 0
        self.tuned_rungs = searchable if count == "all" else searchable[:count]
        for size in study.tuning.grids.get(BatchRule, ()) if study.tuning else ():
            for cell in self.cells.values():
                if cell.rung in self.tuned_rungs:
                    self.tuned(cell, {BatchRule: size})

    def _began_with_first_split(self, folder: Path, configs: Iterable[RunConfig]) -> bool:
        """A study that has since been given other text starts afresh, with today's split."""
        stored = first_split_fingerprints(run.parent for run in folder.glob("runs/*/run.json"))
        for config in configs if stored else ():
            with contextlib.suppress(UserError):  # It is raised again, with the arm's name.
                corpora = open_corpora(config.override(FIRST_SPLIT), self._open_corpus)
                if fingerprint(corpora) in stored:
                    return True
        return False

    def tuned(self, cell: Cell, point: Point) -> Cell:
        """The cell at another batch size or weight decay, matched in FLOPs again."""
        changes = [(each.key, value) for each, value in point.items() if each is not RateRule]
        return self._tuned(cell, *changes) if changes else cell

    def _with_settings(self, cell: Cell, *changes: tuple[str, float]) -> Cell:
        with blame(f"arm {cell.arm.name}, rung {cell.rung}"):
            cell = dataclasses.replace(cell, config=cell.config.override(dict(changes)))
        baseline = self.cells[self.baseline, cell.rung]
        matched = self._match(cell, baseline, self._rungs[cell.rung], baseline.stage_steps)
        if (steps := min(matched.steps.values())) < min(_FEWEST_STEPS, *cell.steps.values()):
            raise UserError(
                f"arm {cell.arm.name}, rung {cell.rung}: a batch size of "
                f"{cell.config.train.batch_size} leaves only {steps} steps. Try smaller ones."
            )
        return matched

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
            config = config.override(rung.overrides)
            config = config.override(in_every_stage(config.to_raw(), self.study.overrides))
            return without_unused_plugins(config)

    def _measure(self, arm: Arm, rung: Rung, name: str, config: RunConfig) -> Cell:
        seeds = [seed + arm.seed_offset for seed in arm.seeds or rung.seeds or self.study.seeds]
        with blame(f"arm {arm.name}, rung {name}"):
            seeded = {seed: with_seed(config, seed) for seed in seeds}
            corpora = self._corpora(config, seeded.values())
            inputs = {seed: self._inputs(own) for seed, own in seeded.items()}
            config = config.fitted_to(corpora[0].tokenizer)
            size, sets = plan(config), eval_sets(with_seed(config, seeds[0]))
        return Cell(
            arm,
            name,
            config,
            corpora,
            sets,
            tuple(map(plugin_at, config.plugins)),
            size.params_active,
            size.params_total,
            tuple(seeds),
            inputs,
            self._folder and self._folder / "runs",
        )

    def _inputs(self, config: RunConfig) -> Inputs:
        self.known_weights |= weights_among(config.inputs)
        named = weights_named(config.init, parts([config, config.stage_configs()]))
        return {
            key: known for key in named if (known := self.known_weights.get(key))
        } | config.inputs

    def _corpora(self, config: RunConfig, seeded: Iterable[RunConfig]) -> list[Corpus]:
        """Seeds may start from weights of their own, but they share their data."""
        found = {}
        for own in dict.fromkeys(seeded):
            if (
                own.init
                and own.init != config.init
                and f"init: {own.init}" not in self.known_weights
            ):
                with blame("init"):
                    RunFolder(own.init).latest_checkpoint()
            corpora = open_corpora(own, self._open_corpus)
            found[fingerprint(corpora)] = corpora
        if len(found) > 1:
            raise UserError(
                f"{_SEED} gives the seeds different text or tokenizers. Give all of them the same."
            )
        return corpora

    def _budgets(self, rung: Rung, baseline: Cell) -> dict[str, list[int]]:
        """The baseline's steps in each stage, for each budget."""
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
        return {name: _whole_steps(flops, baseline) for name, flops in asked.items()}

    def _match(self, cell: Cell, baseline: Cell, rung: Rung, budgets: dict[str, list[int]]) -> Cell:
        steps = {name: _matching(cell, baseline, spent) for name, spent in budgets.items()}
        asked = self.study.model_fields_set
        as_stated = self.has_rl and not rung.tokens and "tokens_per_param" not in asked
        if as_stated or "train.steps" in _keys(self.study.overrides):
            steps = {f"{baseline.config.train.steps} steps": [stage.steps for stage in cell.stages]}
        if not as_stated and "train.steps" in _keys(*cell.arm.overrides, rung.overrides):
            raise UserError(
                f"arm {cell.arm.name}, rung {cell.rung}: train.steps follows from the budget. "
                "Set `tokens_per_param`, or `tokens` on a rung."
            )
        totals = {name: sum(counts) for name, counts in steps.items()}
        first = next(iter(steps.values()))
        changes: Raw = {"train.steps": sum(first)}
        stated = _keys(self.study.base, *cell.arm.overrides, rung.overrides, self.study.overrides)
        if WARMUP_KEY not in stated and (not as_stated or "warmup" in asked):
            changes[WARMUP_KEY] = round(self.study.warmup * first[0])
        with blame(f"arm {cell.arm.name}, rung {cell.rung}"):
            if len(set(totals.values())) < len(totals):
                raise UserError(
                    f"two budgets round to the same number of steps ({totals}). "
                    "Spread them out, or lower train.batch_size."
                )
            config = cell.config.override(changes)
            for counts in steps.values():
                config.override(cell.lasting(counts))
        return dataclasses.replace(cell, config=config, stage_steps=steps)


def _scoring(config: RunConfig) -> Hashable:
    """All that decides which text a run is scored on, and whether it has seen that text."""
    stages = [stage.config for stage in stages_of(config)]
    last, tokenizer = stages[-1], config.data_for_init().tokenizer
    texts = frozenset(texts_of(stage.data for stage in stages))
    media = last.data.vision.sources if last.data.vision and last.data.only_media else None
    lengths = last.train.seq_len, last.train.eval_tokens
    return texts, last.data.text, last.data.task, media, tokenizer, lengths


def _whole_steps(flops: float, cell: Cell) -> list[int]:
    return share_out(max(len(cell.stages), round(flops / cell.flops_per_step)), cell.shares)


def _matching(cell: Cell, baseline: Cell, spent: list[int]) -> list[int]:
    """The steps that cost what the baseline's do: stage by stage, if it has the same stages."""
    if cell.shares != baseline.shares:
        return _whole_steps(baseline.flops(spent), cell)
    pairs = zip(spent, baseline.step_costs, cell.step_costs, strict=True)
    return [max(1, round(steps * theirs / own)) for steps, theirs, own in pairs]


def _load_base(study: Study) -> RunConfig:
    overrides = dict(study.base)
    parent = overrides.pop("extends", None)
    with blame("base"):
        raw = laid_over(read_settings(parent) if parent else {}, overrides)
        raw["plugins"] = list(dict.fromkeys([*(raw.get("plugins") or ()), *study.plugins]))
        load_plugins(raw["plugins"])
        return validate(RunConfig, raw)


def _keys(*overrides: Raw) -> set[str]:
    return {key for raw in overrides for key, _ in leaves(raw)}


def _refuse_what_goes_by_loss(study: Study) -> None:
    if study.tuning:
        raise UserError(
            "`tuning` goes by held-out loss, which RL does not lower. Set it to null, and list the "
            "rates of the RL stage under `grid`."
        )
    for key in ("hold_out", "flops", "metric"):
        if getattr(study, key):
            raise UserError(f"`{key}` is for a fit of held-out scores, and RL has none. Remove it.")


def _refuse_clashes(arm: Arm, rung: Rung) -> None:
    """One of two settings would be dropped without a word."""
    arm_keys, rung_keys = _keys(*arm.overrides), _keys(rung.overrides)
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
