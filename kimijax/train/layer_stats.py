"""From what the layers report, stacked by span, to plain numbers by name and by depth."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kimijax.errors import warn_once
from kimijax.layers import stats
from kimijax.layers.stats import Stat, Stats
from kimijax.models import ModelConfig
from kimijax.models.stack import places
from kimijax.runs.schema import BY_LAYER, StatSummary

MOST_VALUES = 4096
"""diagnostics.json holds one number in place of a stat with more values than this in a layer."""
MOST_LAYERS = 128
"""The rows of a deeper model leave out the values by layer."""

_REDUCTIONS: dict[str, Any] = {"max": np.max, "sum": np.sum, "mean": np.mean, "loss": np.sum}
_OUTSIDE_THE_STACK = (
    ("embedding_layer", "embedding", "embedding"),
    ("residual", "residual", "output"),
    ("final_norm_layer", "norm", "output"),
    ("loss", "loss", "loss"),
)
"""The path, the part and the place of each module that belongs to no layer."""
_STANDARD_NAMES = ("max_logit", "aux_loss", "expert_load", "stream_size", "source_weights")


class Reading(NamedTuple):
    """What one module reported under one name, in one layer.

    Attributes:
        place: the number of a sublayer, or else "embedding", "output" or "loss".
        key: that of the stat, which holds the other layers of its span too.
    """

    part: str
    name: str
    place: int | str
    key: str
    stat: Stat
    value: np.ndarray

    @property
    def column(self) -> str:
        return f"{self.part}/{self.name}"

    @property
    def meaning(self) -> str | None:
        """Return its standard name, if it has one and has the form of the built-in stat."""
        name, rank = self.name.rpartition(".")[2], self.value.ndim
        if self.stat.reduction == "loss":
            return None
        if self.part == "residual" and (name, rank) in (("stream_size", 0), ("source_weights", 1)):
            return name
        is_logged = name in ("max_logit", "aux_loss") or (name, rank) == ("expert_load", 1)
        return name if is_logged and not self.stat.probe else None

    @property
    def number(self) -> float:
        return _reduced(self.value, self.stat.reduction)


def readings(reported: Stats, config: ModelConfig) -> list[Reading]:
    """List a model's stats, without the layers that did not report them."""
    of = functools.cache(functools.partial(stats.of, reported))
    found = []
    for path, part, place, repeat in _modules(config):
        for name, stat in of(path).items():
            value = np.asarray(stat.value) if repeat is None else np.asarray(stat.value)[repeat]
            if value.size and repeat not in stat.absent:
                found.append(Reading(part, name, place, f"{path}.{name}", stat, value))
    return found


def _modules(config: ModelConfig) -> Iterator[tuple[str, str, int | str, int | None]]:
    """Yield each module's path, part and place, and its index on the leading axis of its span."""
    for layer, (path, repeat) in enumerate(places(config)):
        for place, name in enumerate(("mixer", "ffn"), 2 * layer):
            for suffix, part in (("", name), ("_residual", "residual"), ("_norm_layer", "norm")):
                yield f"{path}.{name}{suffix}", part, place, repeat
    yield from ((*module, None) for module in _OUTSIDE_THE_STACK)


def summaries(found: Iterable[Reading], layers: int) -> dict[str, StatSummary]:
    """Combine each stat that has no standard meaning, within each layer and over all."""
    groups = collections.defaultdict(list)
    for each in found:
        if not each.meaning:
            groups[each.column, each.stat.reduction].append(each)
    # Two kinds of layer may use one name for different things.
    uses = collections.Counter(column for column, _ in groups)
    return {
        column if uses[column] == 1 else f"{column}.{reduction}": _summary(group, layers)
        for (column, reduction), group in groups.items()
    }


def _summary(group: Sequence[Reading], layers: int) -> StatSummary:
    reduction, numbers = group[0].stat.reduction, [each.number for each in group]
    of_layer = collections.defaultdict(list)
    for each, number in zip(group, numbers, strict=True):
        if isinstance(each.place, int):
            of_layer[each.place // 2].append(number)
    rounded = {layer: float(f"{_reduced(own, reduction):.4g}") for layer, own in of_layer.items()}
    by_layer = list(map(rounded.get, range(layers))) if rounded else []
    return StatSummary(reduction=reduction, value=_reduced(numbers, reduction), by_layer=by_layer)


def _reduced(values: Any, reduction: str) -> float:
    with np.errstate(invalid="ignore"):  # Infinities of both signs add up to NaN.
        return float(_REDUCTIONS[reduction](np.asarray(values, np.float64)))


def columns(found: Iterable[Reading], layers: int) -> dict[str, Any]:
    """Return what these stats add to a row of metrics.jsonl."""
    row: dict[str, Any] = {}
    for name, summary in summaries(found, layers).items():
        row[name] = summary.value
        if summary.by_layer and layers <= MOST_LAYERS:
            row[BY_LAYER + name] = summary.by_layer
    return row


def by_depth(found: Sequence[Reading], config: ModelConfig) -> dict[str, Any]:
    """List the stats of each sublayer and of the model's ends, as diagnostics.json holds them."""
    sublayers = [
        {"layer": layer, "part": part, "kind": own.kind}
        for layer, spec in enumerate(config.layer_specs())
        for part, own in spec._asdict().items()
    ]
    ends: dict[str, dict[str, Any]] = {"embedding": {}, "output": {}, "loss": {}}
    for each in found:
        entry = sublayers[each.place] if isinstance(each.place, int) else ends[each.place]
        is_taken = each.name in entry or (each.name in _STANDARD_NAMES and not each.meaning)
        entry[each.column if is_taken or each.part == "norm" else each.name] = _stored(each)
    return {"sublayers": sublayers, **ends, "stats": summaries(found, config.layers)}


def _stored(reading: Reading) -> np.ndarray | float:
    if reading.meaning or reading.value.size <= MOST_VALUES:
        return reading.value
    warn_once(
        f"warning: the stat {reading.column!r} has {reading.value.size:,} values in a layer, and "
        f"only {MOST_VALUES:,} can be stored, so it is reduced to one number. Reduce it in the "
        "layer, which also spares copying it from the devices."
    )
    return reading.number
