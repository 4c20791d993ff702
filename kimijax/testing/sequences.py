"""The promises that every part makes about whole sequences."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimijax.layers import Mixer
from kimijax.testing import reports
from kimijax.testing.assertions import (
    FOR_BFLOAT16,
    FOR_FINITE,
    assert_close,
    check_meshes,
    difference,
    error_context,
    finite,
)
from kimijax.testing.subject import Inputs, Results, first_document, forward, run, with_gradients

# bfloat16 rounds to 0.4%, and a few layers make that some percent.
_BFLOAT16_ERROR = 0.25


def check_sequences(name: str, declared: Mixer, inputs: Inputs) -> Results:
    """Check a module on rows of one document each, and return its results once they are packed."""
    packed = inputs.packed()
    with error_context(f"{name} fails"):
        results = run(with_gradients, declared, packed)
    if not finite(results):
        raise AssertionError(
            f"{name} has outputs, gradients or stats that are not finite. {FOR_FINITE}"
        )
    _check_leaks(name, declared, inputs)
    _check_stats(name, declared, packed, results)
    _check_bfloat16(name, declared, packed, results)
    check_meshes(name, lambda mesh: run(with_gradients, declared, packed, mesh=mesh), results)
    return results


def reads_other_tokens(name: str, declared: Mixer, inputs: Inputs) -> bool:
    on = functools.partial(run, with_gradients, declared)
    is_kept = np.random.default_rng(0).random(inputs.tokens.shape) < 0.5
    with error_context(f"{name} fails"):
        found, expected = on(inputs.redrawn(~is_kept)).at(is_kept), on(inputs).at(is_kept)
    return finite(expected) and bool(difference(found, expected))


def _check_leaks(name: str, declared: Mixer, inputs: Inputs) -> None:
    on = functools.partial(run, with_gradients, declared)
    results, time = on(inputs), np.arange(inputs.tokens.shape[1])
    cut, rows = first_document(len(time)), slice(None)
    for end in (cut, cut + 1):  # Either may be the end of a pair of tokens.
        assert_close(
            on(inputs.redrawn(time >= end)).at(rows, slice(end)),
            results.at(rows, slice(end)),
            f"{name} sees later tokens",
            "Mask them, and take no mean or maximum over the sequence.",
        )
    assert_close(
        on(inputs.redrawn([[False], [True]])).at(0),
        results.at(0),
        f"{name} lets one sequence of the batch affect another",
        "Take no mean or maximum over the batch.",
    )
    moved = Inputs(*(np.roll(x, cut, axis=1) for x in inputs))
    assert_close(
        on(moved.redrawn(time < cut).packed()).at(rows, slice(cut, None)),
        results.at(rows, slice(-cut)),
        f"{name} lets one packed document affect the next",
        "Mask by context.segment_ids, start afresh where context.positions is 0, and count "
        "places by context.positions.",
    )


def _check_stats(name: str, declared: Mixer, inputs: Inputs, results: Results) -> None:
    if any(np.ndim(stat.value) for stat in results.stats.values()):
        _, length, width = inputs.x.shape
        other = Inputs.random(width, 2 * length, rows=3)
        shapes = run(functools.partial(jax.eval_shape, forward), declared, other)
        reports.check_sizes(name, results.stats, shapes.stats)

    def sums(inputs: Inputs) -> dict[str, Any]:
        return reports.terms(run(forward, declared, inputs).stats)

    if reports.terms(results.stats):
        reports.check_sums(name, sums, inputs)


def _check_bfloat16(name: str, declared: Mixer, inputs: Inputs, exact: Results) -> None:
    with error_context(f"{name} fails in bfloat16", FOR_BFLOAT16):
        rounded = run(with_gradients, declared, inputs._replace(x=inputs.x.astype(jnp.bfloat16)))
    if not finite(rounded):
        raise AssertionError(f"{name} is not finite in bfloat16. {FOR_BFLOAT16}")
    found, expected = rounded.tokenwise["output"].astype(np.float32), exact.tokenwise["output"]
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (found - expected, expected))
    if np.mean(errors > _BFLOAT16_ERROR * sizes) > 0.5:  # A few tokens may change experts.
        raise AssertionError(
            f"{name} loses its precision in bfloat16: most tokens are off by more than "
            f"{_BFLOAT16_ERROR:.0%}. {FOR_BFLOAT16}"
        )
