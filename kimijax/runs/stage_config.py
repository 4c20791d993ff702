"""A stage as a config states it, and how settings are laid over a config that has stages."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, PositiveInt

from kimijax.config.base import INHERITED, Config, Raw, is_off, leaves, merge
from kimijax.config.loading import read_config
from kimijax.errors import UserError, suggest

Patterns = Annotated[
    tuple[str, ...], pydantic.BeforeValidator(lambda raw: [raw] if isinstance(raw, str) else raw)
]

_OF_THE_RUN = (
    *("seed", "init", "init_match", "plugins", "stages", "data.tokenizer", "data.held_out"),
    *("data.also_held_out", "data.eval"),
    *("train.trackers", "train.keep_steps", "train.fork", "train.profile"),
)


class StageConfig(Config):
    """Its sections are changes to the stage before it.

    Attributes:
        steps: scaled, with those of the other stages, if `train.steps` is not their sum.
        trains, freezes: patterns of weights' dotted paths. The next stage does not inherit them.
    """

    steps: PositiveInt
    trains: Patterns = Field(("*",), min_length=1)
    freezes: Patterns = ()
    model: Raw = Field(default_factory=dict)
    optimizer: Raw = Field(default_factory=dict)
    data: Raw = Field(default_factory=dict)
    train: Raw = Field(default_factory=dict)
    mesh: Raw = Field(default_factory=dict)
    rl: Raw | Literal[False] = Field(default_factory=dict)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_scope(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        raw = as_overrides(merge({}, raw))
        if _touches(raw, "train.steps"):
            raise ValueError("a stage's length is its `steps`. Write that, not train.steps.")
        for key in _OF_THE_RUN:
            if _touches(raw, key):
                raise ValueError(f"{key} holds for the whole run. Move it out of the stage.")
        if isinstance(raw.get("optimizer"), str):
            raw["optimizer"] = {"kind": raw["optimizer"]}
        return raw | {"rl": False} if is_off(raw.get("rl")) else raw

    @pydantic.model_serializer(mode="wrap")
    def _without_empty_sections(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in dump(self).items() if value or value is False}

    def changes(self) -> Raw:
        return self.model_dump(mode="json", exclude={"steps", "trains", "freezes"})


def as_overrides(raw: Any) -> Any:
    """Drop what `merge` notes about a change of kind: it holds for whole configs only."""
    if not isinstance(raw, Mapping):
        return raw
    return {key: as_overrides(item) for key, item in raw.items() if key != INHERITED}


def share_out(total: int, shares: Sequence[int]) -> list[int]:
    """Divide `total` into whole numbers of at least 1, in about these proportions.

    >>> share_out(5, [900, 90, 10])
    [3, 1, 1]
    """
    stops = [0]
    for later, reached in enumerate(itertools.accumulate(shares), 1 - len(shares)):
        fair = round(total * reached / sum(shares))
        stops.append(min(max(fair, stops[-1] + 1), total + later))
    return [stop - start for start, stop in itertools.pairwise(stops)]


def laid_over(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Raw:
    """`merge`, except that new lengths for the stages discard the old `train.steps`."""
    nested = merge({}, changes)
    stages = _stages(nested).values()
    resized = any(is_off(stage) or _touches(stage, "steps") for stage in stages)
    if resized and isinstance(train := base.get("train"), Mapping):
        base = {**base, "train": {key: value for key, value in train.items() if key != "steps"}}
    return merge(base, changes)


def in_every_stage(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Raw:
    """Repeat the changes for each stage whose own settings would otherwise undo them."""

    def undoes(stage: Any, path: str, value: Any) -> bool:
        if isinstance(value, str) and isinstance(stage, Mapping):  # perhaps a kind
            return not {path, f"{path}.kind"}.isdisjoint(dict(leaves(stage)))
        return _touches(stage, path)

    repeated = {
        f"stages.{name}.{path}": value
        for name, stage in _stages(base).items()
        for path, value in leaves(merge({}, changes))
        if undoes(stage, path, value)
    }
    return repeated | dict(changes)


def check_left_out(base: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    for name, stage in _stages(merge({}, changes)).items():
        if is_off(stage) and name not in (known := _stages(base)):
            advice = suggest(name, known) if known else "This run has none."
            raise UserError(f"stages.{name}: there is no such stage to leave out. {advice}")


def _stages(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    return raw["stages"] if isinstance(raw.get("stages"), Mapping) else {}


def _touches(raw: Any, path: str) -> bool:
    """Whether it sets this dotted path, or something in it."""
    stated = leaves(raw) if isinstance(raw, Mapping) else ()
    return any(f"{key}.".startswith(f"{path}.") for key, _ in stated)


def read_settings(name: str | Path) -> Raw:
    """Read a run's config without validating it, and without running its plugins."""
    return read_config(name, lay=laid_over)
