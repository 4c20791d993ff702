"""QK-Clip (Kimi K2, arXiv 2507.20534, algorithm 1)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from kimijax.optim.roles import Roles, checked_roles, on_arrays
from kimijax.params import Clip, dotted


def qk_clip(roles: Roles, threshold: float = 100.0) -> optax.GradientTransformationExtraArgs:
    """After the step, shrink each head whose largest logit passed `threshold` back to it:

        gamma_h = min(1, threshold / max_logit_h),  W_q *= sqrt(gamma_h),  W_k *= sqrt(gamma_h)

    Where heads share a key, as in MLA and GQA, the query's `Clip` takes all of gamma_h instead.
    This must be the last link of a chain. `update` needs the parameters, and the keyword
    `max_logits`: for each `Clip.source`, the largest logit of each head over the whole batch.
    Leading axes there match the leading axes of a stacked weight.
    """
    clips = {name: role.clip for name, role in checked_roles(roles).items() if role.clip}

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        max_logits: Mapping[str, Array] | None = None,
        **_: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        if not clips:
            if max_logits is not None and len(max_logits):
                raise ValueError("qk_clip got max_logits, but no role has a Clip. Add them.")
            return updates, state
        if params is None or max_logits is None:
            raise TypeError("qk_clip needs update(updates, state, params, max_logits=...).")

        def rescale(path: tuple[Any, ...], step: Array, weight: Array) -> Array:
            if (clip := clips.get(dotted(path))) is None:
                return step
            if (source := clip.source_of(dotted(path))) not in max_logits:
                raise ValueError(f"qk_clip: add max_logits[{source!r}], for {dotted(path)}.")
            factors = _column_factors(clip, jnp.asarray(max_logits[source]), threshold)
            if factors.shape[-1] != weight.shape[-1]:
                raise ValueError(
                    f"qk_clip: {dotted(path)} has {weight.shape[-1]} columns, but its heads and "
                    f"slices make {factors.shape[-1]}. Correct Clip.slices."
                )
            return (factors * step + (factors - 1) * weight).astype(step.dtype)

        return jax.tree.map_with_path(rescale, updates, params), state

    return on_arrays(optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update))


def _column_factors(
    clip: Clip, max_logits: Float[Array, "... heads"], threshold: float
) -> Float[Array, "... 1 columns"]:
    shrink = threshold / jnp.maximum(max_logits, threshold)
    channels, exponents = zip(*clip.slices, strict=True)
    factors = jnp.power(shrink[..., None], np.repeat(exponents, channels).astype(np.float32))
    return factors.reshape(*max_logits.shape[:-1], 1, -1)
