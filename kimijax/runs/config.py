"""Everything that defines a run."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from kimijax import swarm  # noqa: F401 (it registers its kinds)
from kimijax.config.base import Config, Raw, added, digest, is_off, leaves, parts, validate
from kimijax.config.mesh import MeshConfig
from kimijax.config.model import ModelConfig
from kimijax.config.optimizer import MuonClipConfig, OptimizerConfig
from kimijax.config.plugins import load_plugins, plugin_at, select_plugins
from kimijax.data import DataConfig, Tokenizer
from kimijax.errors import Limit, UserError
from kimijax.rl.config import RlConfig
from kimijax.runs import stage_config
from kimijax.runs.inputs import Inputs, inputs_of
from kimijax.storage.files import as_path

STEPS = Limit("Steps of a run", 2**31 - 1, "Raise train.batch_size instead.")
ROWS = Limit("Sequences in a batch", 2**20, "It counts sequences, not tokens.")
LENGTH = Limit("Tokens in a sequence", 2**24, "Check the number.")

InitMatch = Literal["exact", "partial", "by_name"]


class Fork(Config):
    run: str
    step: PositiveInt


class Profile(Config):
    """Trace `steps` steps, once `start` are done."""

    start: NonNegativeInt = 10
    steps: PositiveInt = 3


class TrainConfig(Config):
    """The `train` section.

    Attributes:
        batch_size: sequences per step, over all devices and microbatches.
        microbatches: how many microbatches a gradient is accumulated from. By default, the
            fastest number that fits in memory.
        grad_clip: the largest global gradient norm, or null.
        max_loss: a loss above this is a divergence. By default, three times a uniform guess's.
        keep_steps: checkpoints to write and never remove.
        fork: skip ahead by starting from a checkpoint of a run that is this one up to that step.
    """

    steps: Annotated[PositiveInt, AfterValidator(STEPS.within)] = 1000
    batch_size: Annotated[PositiveInt, AfterValidator(ROWS.within)] = 8
    seq_len: Annotated[PositiveInt, AfterValidator(LENGTH.within)] = 512
    microbatches: PositiveInt | None = None
    grad_clip: PositiveFloat | None = 1.0
    max_loss: PositiveFloat | None = None
    eval_tokens: PositiveInt = 65_536
    log_every: PositiveInt = 10
    eval_every: PositiveInt = 500
    checkpoint_every: PositiveInt = 500
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    keep_steps: tuple[PositiveInt, ...] = ()
    fork: Fork | None = None
    profile: Profile | None = None

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.batch_size % (self.microbatches or 1):
            raise ValueError(f"make batch_size ({self.batch_size}) a multiple of microbatches.")
        return self


# How a run is carried out, as opposed to what it computes. These may change when it resumes.
_EXECUTION: dict[str, Any] = {
    "data": {"eval"},
    "mesh": True,
    "model": {"remat", "scan"},
    "rl": {"slots", "concurrency"},
    "train": {
        "microbatches",
        "log_every",
        "eval_every",
        "checkpoint_every",
        "trackers",
        "keep_steps",
        "fork",
        "profile",
    },
}


def _unless_off(raw: Any) -> Any:
    return raw if raw and not is_off(raw) else None


class RunConfig(Config):
    """A run's settings.

    Attributes:
        init: a run folder, or an imported or saved model, whose weights this run starts from.
        init_match: "partial" lets the two models differ, and "by_name" also carries tensors between
            layers of unrelated kinds.
    """

    seed: NonNegativeInt = 0
    plugins: tuple[str, ...] = ()
    init: str | None = None
    init_match: InitMatch = added("exact")
    model: ModelConfig
    optimizer: pydantic.SerializeAsAny[OptimizerConfig] = MuonClipConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    rl: Annotated[RlConfig | None, pydantic.BeforeValidator(_unless_off)] = added(None)
    stages: dict[str, stage_config.StageConfig] = added({})

    @model_validator(mode="before")
    @classmethod
    def _select_plugins(cls, raw: Any) -> Any:
        """A process may have loaded several that define the same kind."""
        if isinstance(raw, Mapping) and isinstance(raw.get("plugins"), list | tuple):
            select_plugins(raw["plugins"])
        return raw

    @pydantic.field_validator("stages", mode="before")
    @classmethod
    def _drop_switched_off(cls, raw: Any) -> Any:
        if (raw := _unless_off(raw)) and not isinstance(raw, Mapping):
            raise ValueError("name each stage, as in {main: {steps: 900}, long: {steps: 100}}.")
        return {name: stage or {} for name, stage in (raw or {}).items() if not is_off(stage)}

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        if self.data.task and (fault := self.data.task.length_fault(self.train.seq_len)):
            raise ValueError(f"train.seq_len: {fault}")
        if self.data.vision and not self.model.vision:
            raise ValueError("data.vision needs a tower to see with. Set model.vision.")
        if self.model.tie_embeddings and self.optimizer.head_lr_factor != 1:
            raise ValueError(
                "optimizer.head_lr_factor needs a head of its own, but model.tie_embeddings is "
                "set. Use optimizer.embedding_lr_factor for the shared table, or untie it."
            )
        if self.rl and (self.data.vision or self.data.task):
            raise ValueError("rl takes no data.vision or data.task. Set it to null.")
        if self.rl and (fault := self.rl.batch_fault(self.train.batch_size)):
            raise ValueError(f"train.batch_size: {fault}")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _keep_first_routing(cls, raw: Any, handler: Any) -> Any:
        """A run of the first release, known by its split, gave a lone expert the whole weight."""
        config = handler(raw)
        if config.data.split_version > 1 or not (names := config.model.lone_routers()):
            return config
        model = config.model.override({f"{name}.normalize": True for name in names})
        return config.model_copy(update={"model": model})

    @model_validator(mode="wrap")
    @classmethod
    def _sum_stage_steps(cls, raw: Any, handler: Any) -> Any:
        """`train.steps` is by default the stages' sum, and leaves each of them at least one."""
        config = handler(raw)
        if not config.stage_configs():
            return config
        steps = sum(stage.steps for stage in config.stages.values())
        if "steps" in config.train.model_fields_set:
            steps = max(config.train.steps, len(config.stages))
        return config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})

    def override(self, changes: Mapping[str, Any]) -> Self:
        return validate(type(self), stage_config.laid_over(self.to_raw(), changes))

    def stage_steps(self) -> dict[str, int]:
        shares = [stage.steps for stage in self.stages.values()]
        return dict(zip(self.stages, stage_config.share_out(self.train.steps, shares), strict=True))

    def stage_configs(self) -> dict[str, Self]:
        """Return the settings in force during each stage."""
        configs, latest = {}, self.model_copy(update={"stages": {}})
        for name, stage in self.stages.items():
            try:
                configs[name] = latest = latest.override(stage.changes())
            except UserError as error:
                raise ValueError(f"stages.{name}: {error}") from None
        return configs

    def identity(self) -> Raw:
        """Return the settings that decide the result, together with its data and its `inputs`."""
        settings = self.model_dump(mode="json", exclude=_EXECUTION | {"stages": True})
        settings["plugins"] = [digest(plugin_at(file).text) for file in self.plugins]
        for name in ("mlp", "moe") if self.data.split_version == 1 else ():
            if (part := settings["model"][name]) and part.get("normalize"):
                del part["normalize"]  # which the first release did not state
        common, steps = dict(leaves(settings)), self.stage_steps()
        for place, (name, config) in enumerate(self.stage_configs().items()):
            stage, own = self.stages[name], config.identity()
            settings["data"].setdefault("stages", {})[name] = own.pop("data")
            # A setting that is back at its default may be left out of the stage's own.
            stated = dict.fromkeys(key for key in common if not key.startswith("data."))
            stated |= leaves(own)
            settings.setdefault("stages", {})[name] = {
                **stage.model_dump(mode="json", include={"trains", "freezes"}),
                **{"place": place, "steps": steps[name], "schedule": "schedule" in stage.optimizer},
                **{key: value for key, value in stated.items() if common.get(key, ...) != value},
            }
        return settings

    @functools.cached_property
    def inputs(self) -> Inputs:
        """These are kept as first computed, since the user's code may keep state as it runs."""
        return inputs_of(self.init, self.plugins, parts([self, self.stage_configs()]))

    def data_for_init(self) -> DataConfig:
        """Return the data's settings, with `init`'s tokenizer in place of the default."""
        data = self.data.model_copy(update={"eval": {}})
        inherited = as_path(self.init or "") / "tokenizer"
        if self.init and inherited.is_dir() and data.tokenizer == DataConfig().tokenizer:
            return data.override({"tokenizer": str(inherited)})
        return data

    def fitted_to(self, tokenizer: Tokenizer) -> Self:
        """Fill in the vocabulary size, or check it."""
        size = self.model.vocab_size or tokenizer.vocab_size
        if size < tokenizer.vocab_size:
            raise UserError(
                f"model.vocab_size is {size}, but the tokenizer has {tokenizer.vocab_size} tokens. "
                "Raise it, or set it to null."
            )
        return self.override({"model.vocab_size": size})


def load_run_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Read a preset or a YAML file, run the plugins that it lists, and validate it."""
    raw = stage_config.read_settings(name)
    stage_config.check_left_out(raw, overrides or {})
    raw = stage_config.laid_over(raw, stage_config.in_every_stage(raw, overrides or {}))
    if "rungs" in raw or "arms" in raw:
        raise UserError(f"{name} describes a study, not one run. Use: kimijax ladder {name}")
    if isinstance(raw.get("plugins"), str):
        raw["plugins"] = [raw["plugins"]]
    if isinstance(raw.get("plugins"), list):
        load_plugins(map(str, raw["plugins"]))
    return validate(RunConfig, raw, name)


def is_study(raw: Mapping[str, Any]) -> bool:
    """Return whether a config, as read from its file, describes a study rather than one run."""
    return any(key in raw for key in ("rungs", "arms", "changes", "grid", "base"))
