"""What layers report beside their outputs, and how reports from several batches combine."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

Reduction = Literal["max", "sum", "mean", "loss", "none"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stat:
    """One reported array.

    Attributes:
        reduction: how batches combine. "none" marks per-token detail, which is never combined.
            "loss" marks a sum over tokens, which joins the loss and is divided as the loss is.
        probe: computed on held-out text only, so that training steps do not pay for it.
        internal: only for `updated_buffers`, and too large to be logged.
    """

    value: jax.Array
    reduction: Reduction = dataclasses.field(metadata={"static": True})
    probe: bool = dataclasses.field(default=False, metadata={"static": True})
    internal: bool = dataclasses.field(default=False, metadata={"static": True})


Stats = dict[str, Stat]
"""Keyed by name inside a module, and by "module.path.name" outside it.

Two names have effects: `max_logit` [heads] feeds QK-Clip, and `aux_loss` joins the loss.
"""

_REDUCTIONS: dict[str, Any] = {"max": jnp.max, "sum": jnp.sum, "mean": jnp.mean, "loss": jnp.sum}


def under(path: str, stats: Stats) -> Stats:
    return {f"{path}.{name}": stat for name, stat in stats.items()}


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


def loss_terms(stats: Stats, total_weight: jax.Array) -> Stats:
    """Return the further terms of the loss, as shares of the mean over a batch."""
    terms = ((key, stat) for key, stat in stats.items() if stat.reduction == "loss")
    return {key: dataclasses.replace(s, value=s.value / total_weight) for key, s in terms}


def by_layer(reports: list[tuple[int, Stats]]) -> Stats:
    """Join the stats of so many layers each. One that a layer did not report counts as 0."""
    examples = {key: stat for _, report in reports for key, stat in report.items()}

    def joined(key: str) -> jax.Array:
        missing = jnp.zeros_like(examples[key].value[:1])
        return jnp.concatenate(
            [r[key].value if key in r else jnp.repeat(missing, count, 0) for count, r in reports]
        )

    return {key: dataclasses.replace(stat, value=joined(key)) for key, stat in examples.items()}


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

    if not count:
        return latest
    return {k: dataclasses.replace(s, value=merged(so_far[k].value, s)) for k, s in latest.items()}
