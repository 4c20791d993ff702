"""One layer on its own, or a few of it in a row if its place in the stack matters to it."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from kimijax import params, sharding
from kimijax.layers import Activations, Cache, Context, Mixer, Stats, stats
from kimijax.layers.base import apply
from kimijax.testing import reports
from kimijax.testing.assertions import error_context, warn
from kimijax.testing.subject import Inputs, run


class Stacked(Mixer):
    """Calls a layer at each depth, on inputs of its own, and joins the outputs' channels."""

    def __init__(self, name: str, layer: Any, out_width: int, count: int = 1) -> None:
        self.name, self.layer, self.out_width, self.count = name, layer, out_width, count

    def __call__(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Activations, Cache, Stats]:
        outputs, caches, shared = [], [], context.shared
        reported: Stats = {}
        for depth, old in enumerate(cache or [None] * self.count):
            own = context.at(depth, shared)
            y, new, found = apply(self.layer, jnp.roll(x, depth, -1), own, old)
            self._check_output(x, y)
            reports.check_stats(self.name, found)
            reports.check_shared(self.name, shared := own.shared)
            outputs.append(sharding.place(y, "batch time _"))
            caches.append(new)
            reported |= stats.under(str(depth), found) if depth else found
        if cache is None:
            context.shared.update(self._tokenwise(shared, x.shape[:2]))
        return jnp.concatenate(outputs, -1), caches, reported

    def init_cache(self, rows: int, length: int, dtype: DTypeLike) -> Cache:
        return [self.layer.init_cache(rows, length, dtype) for _ in range(self.count)]

    def for_decoding(self) -> Self:
        return params.replaced(self, layer=self.layer.for_decoding())

    def _check_output(self, x: Activations, y: Activations) -> None:
        if y.shape != (wanted := (*x.shape[:2], self.out_width)):
            raise AssertionError(
                f"{self.name} turns shape {x.shape} into {y.shape}. It must return {wanted}."
            )
        if jax.typeof(y).sharding.spec[-1]:
            raise AssertionError(
                f"{self.name} returns channels that are split over devices, which a scan cannot "
                'carry. End with linear, and a matrix whose layout ends in "embed".'
            )

    def _tokenwise(self, shared: dict[str, Any], batch: tuple[int, ...]) -> dict[str, Any]:
        """Return the shared values whose leaks can be traced to a token."""
        found = {}
        for path, value in params.by_path(shared).items():
            is_by_pair = batch[1] != self.out_width and batch[1] in value.shape[2:]
            if value.shape[:2] == batch and not is_by_pair:
                found[path] = value
            else:
                warn(
                    f"{self.name} shares {path!r}, which has no entry for each token. If another "
                    "kind reads it, check the two together with check_model."
                )
        return found


def stacked(name: str, layer: Any, out_width: int, inputs: Inputs) -> Stacked:
    """Take three layers if this one reads its depth or shares a value, and one if not."""

    def uses_its_place(layer: Any) -> bool:
        shared: dict[str, Any] = {}

        def call(depth: Any, inputs: Inputs) -> None:
            x, context = inputs.placed()
            apply(layer, x, context._replace(depth=depth, shared=shared))

        jaxpr = jax.make_jaxpr(call)(jnp.int32(0), inputs).jaxpr
        used = (variable for step in jaxpr.eqns for variable in step.invars)
        return bool(shared) or any(variable is jaxpr.invars[0] for variable in used)

    with error_context(f"{name} fails"):
        return Stacked(name, layer, out_width, 3 if run(uses_its_place, layer) else 1)
