"""What a layer reports beside its output must be well formed: its stats and its shared values."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kimijax import params
from kimijax.errors import UserError
from kimijax.layers.stats import Stats, under
from kimijax.testing.assertions import assert_close


def check_stats(name: str, stats: Any) -> None:
    try:
        under(name, stats)
    except UserError as error:
        raise AssertionError(str(error)) from None


def check_sizes(name: str, stats: Stats, of_other_batch: Stats) -> None:
    for key, stat in stats.items():
        if np.shape(stat.value) != np.shape(of_other_batch[key].value):
            raise AssertionError(
                f"{name} reports {key!r} in a shape that follows the batch's, so batches cannot "
                'be combined. Reduce it over batch and time, or give it the reduction "none".'
            )


def check_sums(name: str, sums: Callable[[Any], Any], inputs: Any) -> None:
    """What joins the loss must come to the same when each of two rows is a microbatch."""
    first, second = (jax.tree.map(lambda x, n=n: x[n : n + 1], inputs) for n in range(2))
    assert_close(
        jax.tree.map(np.add, sums(first), sums(second)),
        sums(inputs),
        f"{name} has a loss that is no sum over tokens, so microbatches would not add up",
        "Sum, and do not average. The step divides by the batch's total weight.",
    )


def terms(stats: Stats) -> dict[str, Any]:
    return {key: stat.value for key, stat in stats.items() if stat.reduction == "loss"}


def check_shared(name: str, shared: dict[str, Any]) -> None:
    for path, value in params.by_path(shared).items():
        if not isinstance(value, jax.Array | np.ndarray):
            raise AssertionError(
                f"{name} shares {path!r}, a {type(value).__name__}, but a scan carries only "
                "arrays. Share an array, and use context.depth to count layers."
            )
