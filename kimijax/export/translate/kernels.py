"""Our kernels and the helpers of our layers, as calls of the PyTorch code that an export ships."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_kernels
from kimijax import params
from kimijax.config.rope import RotaryConfig
from kimijax.export.translate.calls import Function, call, rewritten, spelled
from kimijax.export.translate.values import Value, number
from kimijax.layers import cache, exact, norm, sequence
from kimijax.layers.base import Context
from kimijax.layers.mixers import attention, short_conv
from kimijax.layers.rope import apply_rope, cos_sin
from pallas_kernels.kda.reference import log_decay


def _call(template: str, reference: Function, *arrays: Any, **options: Any) -> Any:
    """Record a call with a fixed spelling. An array that is None is written as None."""

    def filled(given: Any) -> list[Any]:
        others = iter(given)
        return [None if x is None else next(others) for x in arrays]

    def spell(_: Any, *values: Value) -> str:
        return template.format(*filled(values))

    present = [x for x in arrays if x is not None]
    return call(spell, lambda *given: reference(*filled(given)), *present, **options)


def _first(x: Any, *_: Any, **__: Any) -> Any:
    return x


@rewritten(params, "linear")
def _linear(original: Function, x: Any, weight: Any, precision: Any = None) -> Any:
    return jnp.matmul(x, weight[...].astype(x.dtype), precision=precision)


@rewritten(params, "linears")
def _linears(original: Function, x: Any, *weights: Any) -> list[Any]:
    return [_linear(original, x, weight) for weight in weights]


@rewritten(exact, "exact_logits")
def _exact_logits(original: Function, x: Any, matrix: Any) -> Any:
    return jnp.matmul(x, matrix, precision="highest")


@spelled(attention, "split_heads")
def _split_heads(x: Value, heads: int) -> str | None:
    return f"{x}.unflatten(-1, ({heads}, -1))" if x.ndim == 3 else None


@spelled(attention, "merge_heads")
def _merge_heads(x: Value) -> str | None:
    return f"{x}.flatten(2)" if x.ndim > 2 else None


@spelled(sequence, "lookup")
def _lookup(table: Value, tokens: Value | None) -> str | None:
    return f"lookup({table}, {tokens})"


@rewritten(sequence, "shift")
def _shift(original: Function, x: Any, steps: Any, context: Context) -> Any:
    def reference(x: Any, segment_ids: Any) -> Any:
        return original(x, steps, Context(segment_ids, segment_ids))

    template = f"shift({{}}, {steps}, {{}})"
    return _call(template, reference, x, context.segment_ids) if isinstance(steps, int) else None


@spelled(norm, "rms_normalized", broadcasts=True)
def _rms_normalized(x: Value, gain: Value, eps: float) -> str | None:
    return f"rms_norm({x}, {gain}, {eps})" if x.ndim == 1 else None


@spelled(norm, "l2_normalized", broadcasts=True)
def _l2_normalized(x: Value) -> str | None:
    return f"l2_norm({x})" if x.ndim == 1 else None


@rewritten(norm, "rms_norm")
def _rms_norm(original: Function, x: Any, gain: Any, eps: float) -> Any:
    reference = functools.partial(original, eps=eps)
    return _call(f"rms_norm({{}}, {{}}, {eps})", reference, x, gain[...], like=_first)


@rewritten(RotaryConfig, "rotate")
def _rotate(original: Function, rope: Any, x: Any, positions: Any, *, interleaved: bool) -> Any:
    def reference(x: Any, positions: Any, frequencies: Any) -> Any:
        rotation = cos_sin(positions[..., None, None] * frequencies, rope.amplitude())
        return apply_rope(x, rotation, interleaved=interleaved)

    template = f"rotate({{}}, {{}}, {{}}, {number(rope.amplitude())}, {interleaved})"
    return _call(template, reference, x, positions, np.float32(rope.frequencies(x.shape[-1])))


@rewritten(pallas_kernels, "attention")
def _attention(
    original: Function,
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    causal: bool = True,
    segment_ids: Any = None,
    backend: str = "auto",
    interpret: Any = False,
) -> tuple[Any, Any]:
    """The maximum logits come from the reference, and are written only if the layer uses them."""

    def reference(q: Any, k: Any, v: Any, segment_ids: Any) -> tuple[Any, Any]:
        return original(q, k, v, scale, causal, segment_ids, "reference")

    template = f"attention({{}}, {{}}, {{}}, {scale and number(scale)}, {causal}, {{}})"
    y = _call(template, lambda *arrays: reference(*arrays)[0], q, k, v, segment_ids)
    return y, reference(q, k, v, segment_ids)[1]


@rewritten(cache.History, "extended")
def _extended(original: Function, history: Any, x: Any, context: Context) -> cache.History:
    arrays = history.entries, x, context.positions, context.real
    return cache.History(
        _call("extend_history({}, {}, {}, {})", _only_shapes, *arrays, like=_first)
    )


@rewritten(cache.History, "read")
def _read(original: Function, history: Any, context: Context) -> Any:
    arrays = history.entries, context.positions, context.real
    return _call("read_history({}, {}, {})", _only_shapes, *arrays, like=_first)


@rewritten(attention, "attend_to_history")
def _attend_to_history(
    original: Function, q: Any, keys: Any, values: Any, context: Context, scale: float
) -> Any:
    def like(q: Any, keys: Any, values: Any, positions: Any) -> Any:
        return jnp.zeros((*q.shape[:3], values.shape[-1]), q.dtype)

    template = f"attend_to_history({{}}, {{}}, {{}}, {{}}, {number(scale)})"
    arrays = q, keys.entries, values.entries, context.positions
    return _call(template, _only_shapes, *arrays, like=like)


def _only_shapes(*_: Any) -> Any:
    raise TypeError("a History cannot be used under jax.vmap or jax.grad")


@rewritten(cache, "carry_over")
def _carry_over(original: Function, tail: Any, x: Any, context: Context) -> tuple[Any, Any]:
    def reference(tail: Any, x: Any, real: Any) -> tuple[Any, Any]:
        return original(tail, x, Context(real, real))

    return _call("carry_over({}, {}, {})", reference, tail, x, context.real)


@rewritten(short_conv, "short_conv")
def _short_conv(
    original: Function,
    x: Any,
    taps: Any,
    positions: Any,
    activation: Function | None = None,
    head_dim: int | None = None,
) -> Any:
    y = _call("short_conv({}, {}, {})", original, x, taps, positions, like=_first)
    if activation is None:
        return y
    by_head = y.reshape(*y.shape[:2], -1, head_dim or np.gcd(y.shape[-1], 128))
    return pallas_kernels.fused(activation, by_head).reshape(y.shape)


@rewritten(pallas_kernels, "kda")
def _kda(
    original: Function,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    scale: Any = None,
    initial_state: Any = None,
    segment_ids: Any = None,
    backend: str = "auto",
    interpret: Any = False,
    *,
    g_min: float | None = None,
    a_log: Any = None,
    dt_bias: Any = None,
) -> tuple[Any, Any]:
    def reference(*arrays: Any) -> tuple[Any, Any]:
        q, k, v, g, beta, state, segment_ids = arrays
        return original(q, k, v, jnp.broadcast_to(g, k.shape), beta, 1.0, state, segment_ids)

    def like(q: Any, k: Any, v: Any, *_: Any) -> tuple[Any, Any]:
        return v, jnp.zeros((k.shape[0], *k.shape[2:], v.shape[-1]))

    g = g[..., None] if g.ndim == 3 else g
    if a_log is not None:
        g = log_decay(g, jnp.exp(a_log)[:, None], dt_bias.reshape(g.shape[2:]), g_min)
    elif g_min is not None:
        g = jnp.where(g < g_min, g_min, g)
    arrays = q * (k.shape[-1] ** -0.5 if scale is None else scale), k, v, g, beta
    template = "kda({}, {}, {}, {}, {}, {}, {})"
    return _call(template, reference, *arrays, initial_state, segment_ids, like=like)


@spelled(pallas_kernels, "grouped_matmul")
def _grouped_matmul(x: Value, w: Value, group_sizes: Value) -> str | None:
    return f"grouped_matmul({x}, {w}, {group_sizes})" if isinstance(group_sizes, Value) else None


@spelled(pallas_kernels, "routed_mlp", like=_first)
def _routed_mlp(
    x: Value, gate: Value, up: Value, down: Value, weights: Value, choices: Value, caps: Any = None
) -> str:
    return f"routed_mlp({x}, {gate}, {up}, {down}, {weights}, {choices}, {caps})"
