"""Which tensors of one model fit another, going by the number of their layer and by their name.

The source is known only by what its folder says, so that none of its code has to run, and so that
the outcome does not depend on the plugins that this process happens to have loaded.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kimijax.config.base import Component, Raw, merge
from kimijax.config.model import ModelConfig

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
Kinds = dict[str, set[str]]
"""For each part, such as `layers.3.mixer`, its kind and the kinds that this descends from."""

UNRELATED = "belongs to an unrelated kind there"

_STACKED = re.compile(r"spans\.(\d+)\.layers\.(\d+)\.(.+)")
_PART = re.compile(r"layers\.\d+\.[^.]+|[^.]+")
_TOWER = "vision.blocks."
_AROUND_THE_LAYERS = {
    "embedding_layer": "embedding",
    "residual": "residual",
    "final_norm_layer": "norm",
    "head_layer": "head",
    "loss": "loss",
}


@dataclasses.dataclass(frozen=True)
class Slot:
    """A tensor is `weights[path][index]`."""

    path: str
    index: tuple[int, ...]
    shape: Shape


def part_of(name: str) -> str:
    """Return what holds a tensor, such as `layers.3.mixer`."""
    return _PART.findall(name)[0]


def slots(shapes: Shapes, by_sublayer: Collection[str] = ()) -> dict[str, Slot]:
    """Name each tensor in a way that does not depend on how the layers are folded into spans."""
    numbers, found = _layer_numbers(shapes), {}
    for path, shape in shapes.items():
        if stacked := _STACKED.fullmatch(path):
            span, offset, name = stacked.groups()
            names = [f"layers.{number}.{name}" for number in numbers[int(span), int(offset)]]
        elif path.startswith(_TOWER):
            names = [path.replace(_TOWER, f"{_TOWER}{number}.") for number in range(shape[0])]
        elif path in by_sublayer:  # A row beyond the pairs of sublayers is for the model's output.
            paired = shape[0] // 2 * 2
            names = [f"{path}.{row if row < paired else 'output'}" for row in range(shape[0])]
        else:
            found[path] = Slot(path, (), shape)
            continue
        found |= {name: Slot(path, (row,), shape[1:]) for row, name in enumerate(names)}
    return dict(sorted(found.items(), key=lambda item: _in_order(item[0])))


def _in_order(name: str) -> list[str]:
    return [word.zfill(8) if word.isdecimal() else word for word in name.split(".")]


def _layer_numbers(shapes: Shapes) -> dict[tuple[int, int], range]:
    """For each span and each offset in its period, return the layers that are stacked there."""
    stacks = ((_STACKED.fullmatch(path), shape) for path, shape in shapes.items())
    repeats = {(int(found[1]), int(found[2])): shape[0] for found, shape in stacks if found}
    numbers, first = dict[tuple[int, int], range](), 0
    for span, period in sorted(collections.Counter(span for span, _ in repeats).items()):
        end = first + period * repeats[span, 0]
        numbers |= {(span, offset): range(first + offset, end, period) for offset in range(period)}
        first = end
    return numbers


def rows_by_sublayer(ours: Shapes, theirs: Shapes) -> set[str]:
    """Find the weights of the residual connection that follow the depth, if that has changed."""
    depths = [sum(map(len, _layer_numbers(shapes).values())) for shapes in (ours, theirs)]
    shared = (path for path in ours.keys() & theirs.keys() if part_of(path) == "residual")
    changed = (path for path in shared if () != ours[path][:1] != theirs[path][:1] != ())
    return {path for path in changed if [ours[path][0] // 2, theirs[path][0] // 2] == depths}


def kinds_of(config: ModelConfig) -> Kinds:
    ancestry = {part.kind: part.ancestry() for part in config.plugin_parts()}
    return stored_kinds({"model": config.to_raw()}, ancestry)


def stored_kinds(run: Raw, ancestry: Mapping[str, list[str]]) -> Kinds:
    """Read a run's settings. Its weights have served each kind that one of its stages chose."""
    classes = (item for family in Component.__subclasses__() for item in family.kinds.items())
    built_in = {kind: c.ancestry() for kind, c in classes if c.__module__.startswith("kimijax.")}
    known, found = built_in | dict(ancestry), collections.defaultdict(set)
    changes = (stage.get("model", {}) for stage in run.get("stages", {}).values())
    for model in itertools.accumulate(changes, merge, initial=run["model"]):
        for part, kind in _parts(model):
            found[part].update(known.get(kind, [kind]))
    return dict(found)


def _parts(model: Raw) -> Iterator[tuple[str, str]]:
    """Yield each part with its kind, as `ModelConfig.layer_specs` would, but from raw settings."""

    def kind(section: Any, name: str) -> str:
        return section.get("kind", name) if isinstance(section, Mapping) else section or name

    def setting(key: str) -> Any:
        return model.get(key, ModelConfig.model_fields[key].default)

    for part, key in _AROUND_THE_LAYERS.items():
        yield part, kind(model.get(key), key)
    for number, name in zip(range(model["layers"]), itertools.cycle(setting("pattern"))):
        mixer = (number == model["layers"] - 1 and setting("last_mixer")) or name
        ffn = "moe" if setting("moe") and number >= setting("dense_layers") else "mlp"
        yield f"layers.{number}.mixer", kind(model.get("mixers", {}).get(mixer), mixer)
        yield f"layers.{number}.ffn", kind(model[ffn], ffn)
        for sublayer in ("mixer", "ffn"):
            yield f"layers.{number}.{sublayer}_norm_layer", kind(model.get("norm"), "norm")


def unrelated_parts(ours: Kinds, theirs: Kinds) -> set[str]:
    return {part for part in ours.keys() & theirs.keys() if ours[part].isdisjoint(theirs[part])}


def misfits(ours: Shapes, theirs: Shapes, unrelated: Collection[str]) -> dict[str, str]:
    """Say why each of our tensors cannot be loaded, if it cannot.

    KDA's `q` is not GQA's, so an unrelated part gives nothing unless it has just our tensors.
    """
    names = ours.keys() | theirs.keys()
    different = {part_of(name) for name in names if ours.get(name) != theirs.get(name)}
    found = {}
    for name, shape in ours.items():
        if theirs.get(name) != shape:
            found[name] = f"is {theirs.get(name, 'absent')} there and {shape} here"
        elif (part := part_of(name)) in unrelated and part in different:
            found[name] = UNRELATED
    return found
