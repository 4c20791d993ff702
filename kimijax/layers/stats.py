"""What layers report beside their outputs, and how reports from several batches combine."""

import dataclasses
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from kimijax.errors import UserError, suggest

Reduction = Literal["max", "sum", "mean", "loss", "none"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stat:
    """One reported array.

    Attributes:
        reduction: how batches combine, and in the logs its values and its layers. "none" marks
            per-token detail, which is never combined or logged. "loss" marks a sum over tokens,
            which joins the loss and is divided as the loss is.
        probe: computed on held-out text only, so that training steps do not pay for it.
        internal: only for `updated_buffers`, and too large to be logged.
        absent: set by the stack, for the layers on the leading axis that did not report it.
    """

    value: jax.Array
    reduction: Reduction = dataclasses.field(metadata={"static": True})
    probe: bool = dataclasses.field(default=False, metadata={"static": True})
    internal: bool = dataclasses.field(default=False, metadata={"static": True})
    absent: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.reduction, str) or self.reduction not in get_args(Reduction):
            advice = suggest(str(self.reduction), get_args(Reduction))
            raise UserError(f"Stat(value, reduction) has no reduction {self.reduction!r}. {advice}")
        if self.probe and self.reduction == "loss":
            raise UserError("Training skips a probe, so it cannot join the loss. Drop probe=True.")


Stats = dict[str, Stat]
"""Keyed by name inside a module, and by "module.path.name" outside it.

Two names have effects: `max_logit` [heads] feeds QK-Clip, and `aux_loss` joins the loss.
"""

_REDUCTIONS: dict[str, Any] = {"max": jnp.max, "sum": jnp.sum, "mean": jnp.mean, "loss": jnp.sum}


def under(path: str, stats: Stats) -> Stats:
    """Name what a module has returned by its path, and refuse what is no `Stats`."""
    if not isinstance(stats, dict) or not all(isinstance(name, str) for name in stats):
        raise UserError(f"{path} must return its stats as a dict of Stats by name, or else {{}}.")
    for name, stat in stats.items():
        if not isinstance(stat, Stat):
            raise UserError(
                f"{path} reports {name!r} without a reduction. Wrap it, as in "
                'layers.Stat(value, "mean").'
            )
        if not _is_real(stat.value):
            raise UserError(
                f"{path} reports {name!r} as a Stat that holds no array of real numbers. Give it "
                "one, or report each array under a name of its own."
            )
    return {f"{path}.{name}": stat for name, stat in stats.items()}


def _is_real(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(value, int | float) if dtype is None else not np.iscomplexobj(value)


def of(stats: Stats, path: str) -> Stats:
    """Undo `under`, and return what one module reported."""
    prefix = f"{path}."
    return {key.removeprefix(prefix): s for key, s in stats.items() if key.startswith(prefix)}


def named(stats: Stats, name: str) -> dict[str, jax.Array]:
    """Return every value that is reported under one name, by the path of its module."""
    suffix = f".{name}"
    return {key.removesuffix(suffix): s.value for key, s in stats.items() if key.endswith(suffix)}


def combinable(stats: Stats, *, probes: bool) -> Stats:
    return {k: s for k, s in stats.items() if s.reduction != "none" and (probes or not s.probe)}


def loss_terms(stats: Stats, total_weight: jax.Array | float) -> Stats:
    """Return the further terms of the loss, as shares of the mean over a batch."""
    terms = ((key, stat) for key, stat in stats.items() if stat.reduction == "loss")
    return {key: dataclasses.replace(s, value=s.value / total_weight) for key, s in terms}


def auxiliary_loss(stats: Stats) -> Any:
    """Sum all that is named `aux_loss`, unless it already counts among the `loss_terms`."""
    others = {key: stat for key, stat in stats.items() if stat.reduction != "loss"}
    return sum(jnp.sum(value) for value in named(others, "aux_loss").values())


def added_loss(stats: Stats, total_weight: Any, parts: int = 1) -> jax.Array:
    """Return all that joins the mean loss, from the stats of one of a batch's equal `parts`."""
    terms = sum(term.value.sum() for term in loss_terms(stats, total_weight).values())
    return jnp.asarray(auxiliary_loss(stats) / parts + terms)


def by_layer(reports: list[tuple[int, Stats]]) -> Stats:
    """Join the stats of so many layers each. A layer that is `absent` from one has zeros."""
    examples = {key: stat for _, report in reports for key, stat in report.items()}
    of_layers = [report for count, report in reports for _ in range(count)]

    def joined(key: str, example: Stat) -> Stat:
        missing = jnp.zeros_like(example.value[:1])
        value = jnp.concatenate(
            [r[key].value if key in r else jnp.repeat(missing, count, 0) for count, r in reports]
        )
        absent = tuple(layer for layer, report in enumerate(of_layers) if key not in report)
        return dataclasses.replace(example, value=value, absent=absent)

    return {key: joined(key, stat) for key, stat in examples.items()}


def for_logs(stats: Stats) -> Stats:
    return {key: stat for key, stat in stats.items() if not stat.internal}


def combine(stats: Stats) -> Stats:
    """Reduce over a leading axis of equally large batches."""
    return {
        key: dataclasses.replace(stat, value=_REDUCTIONS[stat.reduction](stat.value, axis=0))
        for key, stat in stats.items()
    }


def absorb(so_far: Stats, latest: Stats, count: int) -> Stats:
    """`combine` for a stream of NumPy stats: add one batch to the `count` before it."""

    def merged(old: Any, new: Stat) -> Any:
        if new.reduction == "mean":
            return (count * old + new.value) / (count + 1)
        return np.maximum(old, new.value) if new.reduction == "max" else old + new.value

    # Booleans would not add up, and narrow types would overflow or round.
    latest = jax.tree.map(lambda x: x.astype(int if x.dtype.kind in "biu" else float), latest)
    if not count:
        return latest
    return {k: dataclasses.replace(s, value=merged(so_far[k].value, s)) for k, s in latest.items()}
