"""The check of a residual connection."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from kimijax import layers, params
from kimijax.layers import Activations, Context, Residual, Stats, stats
from kimijax.layers.base import TokenWise
from kimijax.testing import reports
from kimijax.testing.assertions import assert_close, error_context, warn
from kimijax.testing.sequences import check_sequences
from kimijax.testing.stacked import Stacked
from kimijax.testing.subject import NORM_EPS, Inputs, forward, run, splittable

_NAME = "The residual connection"
_SUBLAYERS = 4

Mode = Literal["read", "unrolled", "scanned"]


def check_residual(config: layers.ResidualConfig, width: int = 32, length: int = 37) -> None:
    """A residual connection makes the promises of a token mixer, unrolled and inside a scan.

    If it overrides `pre_norm` or `unrolled`, they must give what `read` gives.
    """
    residual = config.build(width, NORM_EPS, _SUBLAYERS)
    inputs = Inputs.random(width, splittable(length))

    def subject(mode: Mode) -> Stacked:
        return Stacked(_NAME, _Sublayers(residual, width, mode), width)

    unrolled = check_sequences(_NAME, subject("unrolled"), inputs).tokenwise
    with error_context(
        f"{_NAME} fails in a scan, which traces the index and fixes the carry's shape",
        "Choose with jnp.where or by indexing, and let `start` make room for all that is written.",
    ):
        run(functools.partial(jax.eval_shape, forward), subject("scanned"), inputs)
    scanned = check_sequences(_NAME, subject("scanned"), inputs).tokenwise
    fix = "Compute the same whether the index is a number or traced."
    assert_close(scanned, unrolled, f"{_NAME} changes inside a scan", fix)
    assert_close(
        unrolled,
        run(forward, subject("read"), inputs.packed()).tokenwise,
        f"{_NAME} has a pre_norm that is not the RMSNorm of what `read` gives",
        "Make the two agree, since a model with another norm calls only `read`.",
    )
    first_input = functools.partial(jax.eval_shape, lambda r, x: r.read(r.start(x), 0)[0])
    if run(first_input, residual, inputs.x.astype(jnp.bfloat16)).dtype != jnp.bfloat16:
        warn(f"{_NAME} makes a bfloat16 model compute in float32. Cast what `read` returns.")


class _Sublayers(TokenWise):
    """Runs a connection around sublayers that have no weights, in one of the model's ways."""

    def __init__(self, residual: Residual, width: int, mode: Mode) -> None:
        self.residual, self.gain, self.mode = residual, params.gain(width), mode

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, Stats]:
        residual = self.residual.unrolled() if self.mode == "unrolled" else self.residual

        def read(carry: Any, index: Any) -> tuple[Any, Activations, Stats]:
            pre_norm = (Residual if self.mode == "read" else type(residual)).pre_norm
            carry, x, found = pre_norm(residual, carry, index, self.gain, NORM_EPS)
            reports.check_stats(_NAME, found)
            return carry, x, found

        def sublayer(carry: Any, index: Any) -> tuple[Any, Stats]:
            carry, x, found = read(carry, index)
            return residual.write(carry, jnp.sin(x + index).astype(x.dtype), index), found

        carry = residual.start(x)
        reported: Stats = {}
        if self.mode == "scanned":
            carry, reported = jax.lax.scan(sublayer, carry, jnp.arange(_SUBLAYERS))
        else:
            for index in range(_SUBLAYERS):
                carry, found = sublayer(carry, index)
                reported |= stats.under(str(index), found)
        return read(carry, _SUBLAYERS)[1], reported
