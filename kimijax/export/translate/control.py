"""Rules for the primitives that hold other jaxprs: calls, loops, branches and custom gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from kimijax.export.translate.source import summary
from kimijax.export.translate.values import Value, listed, size
from kimijax.export.translate.walk import Walk, bind, rule


def nested(walk: Walk, name: str, jaxpr: Any, closed_over: Sequence[Value] = ()) -> str:
    """Define a jaxpr as a function of all but its first arguments."""
    likes = jaxpr.in_avals[len(closed_over) :]
    return walk.function(name, likes, lambda own: walk.run(jaxpr, [*closed_over, *own]))


@rule("jit")
def _jit(walk: Walk, *operands: Value, jaxpr: Any, **_: Any) -> list[Value]:
    return walk.inline(jaxpr, operands)


@rule("checkpoint", "closed_call", "composite", "eval_jaxpr", "remat2", "shard_map")
def _call(walk: Walk, *operands: Value, **params: Any) -> list[Value]:
    jaxpr = params.get("jaxpr") or params.get("call_jaxpr") or next(jaxprs_in_params(params))
    return walk.run(jaxpr, operands)


@rule("call_hi_primitive")
def _expand(walk: Walk, *operands: Value, **params: Any) -> list[Value] | None:
    """JAX defines a high-level primitive, such as `searchsorted`, by a function of plain ones."""
    expand = functools.partial(walk.equation.primitive.to_lojax, **params)
    return _traced(walk, expand, operands, lambda jaxpr: walk.inline(jaxpr, operands))


def _traced(walk: Walk, function: Any, likes: Sequence[Value], use: Callable[[Any], Any]) -> Any:
    """Trace a function that the layer's own trace did not run, and `use` its jaxpr."""
    try:
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in likes))
    except Exception as error:
        cause = f"{walk.equation.primitive.name} fails with symbolic sizes ({summary(error)})"
        return walk.refuse(cause, [x.aval for x in walk.equation.outvars])
    return use(jaxpr)


@rule("scan")
def _scan(walk: Walk, *operands: Value, jaxpr: Any, length: Any, reverse: bool, **_: Any) -> str:
    """What is scanned over, or stacked, has an axis more outside the body than inside."""
    results = zip(walk.equation.outvars, jaxpr.out_avals, strict=True)
    carried = sum(outer.aval.ndim == inner.ndim for outer, inner in results)
    whole = sum(
        outer.ndim == inner.ndim for outer, inner in zip(operands, jaxpr.in_avals, strict=True)
    )
    step = nested(walk, "step", jaxpr, operands[: whole - carried])
    carry, xs = listed(operands[whole - carried : whole]), listed(operands[whole:])
    return f"scan({step}, {carry}, {xs}, {size(length)}{', reverse=True' * reverse})"


@rule("while")
def _while(walk: Walk, *operands: Value, cond_nconsts: int, body_nconsts: int, **p: Any) -> str:
    first = cond_nconsts + body_nconsts
    goes_on = nested(walk, "goes_on", p["cond_jaxpr"], operands[:cond_nconsts])
    step = nested(walk, "step", p["body_jaxpr"], operands[cond_nconsts:first])
    return f"while_loop({goes_on}, {step}, {listed(operands[first:])})"


@rule("cond")
def _cond(walk: Walk, index: Value, *operands: Value, branches: Any, **_: Any) -> str | list[Value]:
    if index.known is not None:
        return walk.run(branches[int(index.known)], operands)
    functions = [nested(walk, "branch", branch, operands) for branch in branches]
    return f"{listed(functions)}[int({index:n})]()"


@rule("platform_index")
def _platform_index(walk: Walk, *, platforms: Any) -> Value:
    chosen = next(place for place, names in enumerate(platforms) if not names or "cpu" in names)
    return walk.constant(np.int32(chosen))


@rule("custom_jvp_call", "custom_vjp_call")
def _custom_gradient(
    walk: Walk, *operands: Value, call_jaxpr: Any, num_consts: int, **_: Any
) -> str | list[Value]:
    """The gradient is translated too, so that a straight-through estimator stays one."""
    varied = [place for place, x in enumerate(operands) if place >= num_consts and x.is_float]
    results = [Value("", x.aval.shape, x.aval.dtype) for x in walk.equation.outvars]
    if walk.is_in_gradient or not varied or not any(y.is_float for y in results):
        return walk.run(call_jaxpr, operands)

    def gradients(*arrays: Any) -> Any:
        inputs, d_results = arrays[: len(operands)], arrays[len(operands) :]

        def floats(*own: Any) -> list[Any]:
            changed = dict(zip(varied, own, strict=True))
            found = bind(walk.equation, *(changed.get(place, x) for place, x in enumerate(inputs)))
            return [y for y, like in zip(found, results, strict=True) if like.is_float]

        _, pull_back = jax.vjp(floats, *(inputs[place] for place in varied))
        return pull_back([d for d, y in zip(d_results, results, strict=True) if y.is_float])

    def gradient(backward: Any, own: list[Value]) -> list[Any]:
        walk.is_in_gradient = True  # It is not differentiated again.
        found = dict(zip(varied, walk.inline(backward, own), strict=True))
        walk.is_in_gradient = False
        return [found.get(place) for place in range(len(operands))]

    def spell(backward: Any) -> str:
        function = nested(walk, "function", call_jaxpr)
        own = walk.function(
            "gradient", [*operands, *results], functools.partial(gradient, backward)
        )
        return f"with_gradient({function}, {own}, {', '.join(map(format, operands))})"

    return _traced(walk, gradients, [*operands, *results], spell)
