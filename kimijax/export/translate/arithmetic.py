"""Rules for the elementwise primitives, and for reductions."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from kimijax.export.translate.values import Value, cast, size, sizes, wrapped
from kimijax.export.translate.walk import RULES, Walk, rule

_METHODS = """abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc exp exp2 expm1
floor lgamma log log1p log2 rsqrt sign sin sinh sqrt square tan tanh"""
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "pow": "**", "shift_left": "<<"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"eq_to": "==", "lt_to": "<", "le_to": "<=", "and": "&", "or": "|", "xor": "^"}
_ELEMENTWISE = {
    **{name: f"{{0}}.{name}()" for name in _METHODS.split()},
    **{name: f"{{0:n}} {symbol} {{1:n}}" for name, symbol in _OPERATORS.items()},
    "atan2": "torch.atan2({0}, {1})",
    "cbrt": "{0}.sign() * {0}.abs() ** (1 / 3)",
    "clamp": "torch.minimum(torch.maximum({1}, {0}), {2})",
    "complex": "torch.complex({0}.float(), {1}.float())",
    "conj": "{0}.conj_physical()",
    "erf_inv": "{0}.erfinv()",
    "fma": "{0} * {1} + {2}",
    "imag": "{0}.imag",
    "is_finite": "{0}.isfinite()",
    "logistic": "{0}.sigmoid()",
    "neg": "-{0}",
    "nextafter": "torch.nextafter({0}, {1})",
    "not": "~{0}",
    "one_minus_square": "1 - {0}.square()",
    "real": "{0}.real",
    "rem": "torch.fmod({0}, {1:n})",
    "shift_right_arithmetic": "{0:n} >> {1:n}",
}
_NEUTRAL = {"add": 0, "mul": 1}


def _broadcasts_to(shape: tuple[Any, ...], operands: list[Value]) -> bool:
    columns = itertools.zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1)
    return tuple(next((n for n in each if n != 1), 1) for each in columns)[::-1] == shape


def _operands(walk: Walk, *operands: Value) -> list[Value]:
    """Leave what broadcasting can to PyTorch. One operand stays a tensor, to give the dtype."""
    chosen = [x.loose or x for x in operands]
    for place, whole in enumerate(operands):
        if not _broadcasts_to(walk.result.shape, chosen):
            chosen[place] = whole
    if all(x.number for x in chosen):
        chosen[0] = dataclasses.replace(chosen[0], number=None)
    return chosen


def _elementwise(template: str, walk: Walk, *operands: Value, **_: Any) -> str | Value:
    name, result, chosen = walk.equation.primitive.name, walk.result, _operands(walk, *operands)
    for x, other in itertools.permutations(chosen) if name in _NEUTRAL else ():
        if other.number and other.known == _NEUTRAL[name] and x.dtype == result.dtype:
            return x
    if any(x.dtype != result.dtype for x in chosen) and name in _NEUTRAL:  # a widening product
        chosen = [Value(f"({cast(x.text, result.dtype)})", x.shape, x.dtype) for x in chosen]
    return wrapped(template.format(*chosen), result.dtype)


RULES.update({name: functools.partial(_elementwise, text) for name, text in _ELEMENTWISE.items()})


@rule("div")
def _div(walk: Walk, x: Value, y: Value, **_: Any) -> str | Value:
    is_integer = np.dtype(x.dtype).kind in "iu"
    template = "torch.div({0}, {1:n}, rounding_mode='trunc')" if is_integer else "{0:n} / {1:n}"
    return _elementwise(template, walk, x, y)


@rule("max", "min")
def _extreme(walk: Walk, *operands: Value) -> str:
    name = walk.equation.primitive.name
    x, y = sorted(_operands(walk, *operands), key=lambda each: bool(each.number))
    if y.number and x.dtype != bool:
        return f"{x}.clamp({'min' if name == 'max' else 'max'}={y:n})"
    return f"torch.{name}imum({x}, {y})"


@rule("integer_pow")
def _integer_pow(walk: Walk, x: Value, *, y: Any) -> str:
    return wrapped(f"{x} ** ({size(y)})", x.dtype)


@rule("shift_right_logical")
def _shift_right(walk: Walk, x: Value, bits: Value) -> str | Value:
    if np.dtype(x.dtype).kind == "u":
        return _elementwise("{0:n} >> {1:n}", walk, x, bits)
    return cast(f"({x}.long() & {2 ** (8 * x.dtype.itemsize) - 1}) >> {bits:n}", x.dtype)


@rule("population_count")
def _count_bits(walk: Walk, x: Value) -> str:
    return f"count_bits({x}, {8 * x.dtype.itemsize})"


@rule("round")
def _round(walk: Walk, x: Value, *, rounding_method: int) -> str:
    return f"{x}.round()" if rounding_method else f"{x}.sign() * ({x}.abs() + 0.5).floor()"


@rule("select_n")
def _select(walk: Walk, *operands: Value) -> str | Value:
    which, *cases = _operands(walk, *operands)
    if which.number and which.known is not None:
        return operands[1 + int(which.known)]
    if all(x.number for x in cases) and cases[0].dtype != np.float32:
        cases[0] = dataclasses.replace(cases[0], number=None)
    text = f"{cases[0]:n}"
    for place, case in enumerate(cases[1:], 1):
        condition = which.text if which.dtype == bool else f"{which} == {place}"
        text = f"torch.where({condition}, {case:n}, {text})"
    return text


@rule("convert_element_type")
def _convert(walk: Walk, x: Value, *, new_dtype: Any, **_: Any) -> Value:
    return _converted(walk, x, new_dtype)


def _converted(walk: Walk, x: Value, new_dtype: Any) -> Value:
    if x.dtype == new_dtype:
        return x
    if x.number and x.known is not None:
        return walk.constant(x.known.astype(new_dtype))
    if x.number and new_dtype == np.float32:
        return Value.of_number(f"float({x.number})", new_dtype)
    whole = walk.assign(cast(x.text, new_dtype), dataclasses.replace(x, dtype=new_dtype))
    return dataclasses.replace(whole, loose=x.loose and _converted(walk, x.loose, new_dtype))


@rule("bitcast_convert_type")
def _bitcast(walk: Walk, x: Value, *, new_dtype: Any) -> str | None:
    if x.dtype.itemsize != 4 or new_dtype.itemsize != 4:
        return None
    bits = f"{x}.float().view(torch.int32)" if x.is_float else f"{x}.int()"
    return f"{bits}.view(torch.float32)" if new_dtype == np.float32 else cast(bits, new_dtype)


@rule("reduce_precision")
def _reduce_precision(
    walk: Walk, x: Value, *, exponent_bits: int, mantissa_bits: int
) -> str | None:
    narrow = {(8, 23): "float32", (8, 7): "bfloat16", (5, 10): "float16"}
    dtype = narrow.get((exponent_bits, mantissa_bits))
    return dtype and cast(f"{x}.to(torch.{dtype})", x.dtype)


def own_dtype(text: str, x: Value) -> str:
    """PyTorch widens the sums and products of integers."""
    return cast(text, x.dtype) if np.dtype(x.dtype).kind in "biu" else text


@rule(
    "reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_xor", "reduce_prod"
)
def _reduce(walk: Walk, x: Value, *, axes: tuple[int, ...], **_: Any) -> str | Value:
    name = walk.equation.primitive.name.removeprefix("reduce_")
    if not axes:
        return x
    if name == "xor" or (name in ("and", "or") and x.dtype != bool):
        return f"fold(torch.bitwise_{name}, {x}, {sizes(axes)})"
    if name == "prod":
        return own_dtype(x.text + "".join(f".prod({a})" for a in sorted(axes)[::-1]), x)
    method = {"max": "amax", "min": "amin", "and": "all", "or": "any"}.get(name, name)
    text = f"{x}.{method}({axes[0] if len(axes) == 1 else sizes(axes)})"
    return own_dtype(text, x) if name == "sum" else text


@rule("argmax", "argmin")
def _arg_extreme(walk: Walk, x: Value, *, axes: tuple[int], index_dtype: Any) -> str:
    values = f"{x}.int()" if x.dtype == bool else x.text
    return cast(f"{values}.{walk.equation.primitive.name}({axes[0]})", index_dtype)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(walk: Walk, x: Value, *, axis: int, reverse: bool) -> str:
    name, flip = walk.equation.primitive.name, f".flip({axis})" * reverse
    if name in ("cummax", "cummin"):
        return f"{x}{flip}.{name}({axis}).values{flip}"
    method = name.replace("cumlog", "logcum")
    return own_dtype(f"{x}{flip}.{method}({axis}){flip}", x)


@rule("sort")
def _sort(walk: Walk, *arrays: Value, dimension: int, num_keys: int, **_: Any) -> list[Value]:
    """A stable sort by each key, from the last to the first."""
    for key in reversed(range(num_keys)):
        order = walk.assign(f"{arrays[key]}.argsort(dim={dimension}, stable=True)", arrays[0])
        arrays = tuple(walk.assign(f"{x}.gather({dimension}, {order})", x) for x in arrays)
    return list(arrays)


@rule("approx_top_k")
def _approximate_top_k(
    walk: Walk, x: Value, *, k: Any, reduction_dimension: int, **p: Any
) -> str | None:
    """It is exact, as it is in JAX anywhere but on a TPU."""
    is_plain = p["is_max_k"] and p["aggregate_to_topk"]
    return f"top_k({x}, {size(k)}, {reduction_dimension})" if is_plain else None


@rule("top_k")
def _top_k(walk: Walk, x: Value, *, k: Any, axis: int = -1, **_: Any) -> str:
    return f"top_k({x}, {size(k)}, {axis})"
