"""Rules for products, convolutions and linear algebra."""

import string
from typing import Any

import numpy as np

from kimijax.export.translate.arithmetic import own_dtype
from kimijax.export.translate.values import Value, cast, number, size, sizes, torch_dtype, wrapped
from kimijax.export.translate.walk import Walk, rule


@rule("dot_general")
def _dot(walk: Walk, *pair: Value, dimension_numbers: Any, precision: Any, **_: Any) -> str:
    (x, y), dtype = pair, walk.result.dtype
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    texts = [z.text if z.dtype == dtype else f"({cast(z.text, dtype)})" for z in pair]
    is_plain = not x_batch and (*x_summed, *y_summed) == (x.ndim - 1, 0)
    if is_plain and y.is_layer and "highest" not in str(precision).lower():
        return " @ ".join(texts)
    if is_plain and y.ndim == 2:
        return wrapped(f"matmul({', '.join(texts)})", dtype)
    left, right = string.ascii_lowercase[: x.ndim], list(string.ascii_lowercase[x.ndim :][: y.ndim])
    for own, other in zip((*x_summed, *x_batch), (*y_summed, *y_batch), strict=True):
        right[other] = left[own]
    kept = [left[axis] for axis in x_batch]
    kept += [c for c in left if c not in right] + [c for c in right if c not in left]
    equation = f"{left},{''.join(right)}->{''.join(kept)}"
    return wrapped(f"einsum({equation!r}, {', '.join(texts)})", dtype)


@rule("ragged_dot_general")
def _ragged_dot(walk: Walk, x: Value, w: Value, groups: Value, **params: Any) -> str | None:
    numbers = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    is_plain = (x.ndim, w.ndim, *map(list, numbers[0])) == (2, 3, [1], [1])
    return f"grouped_matmul({x}, {w}, {groups})" if is_plain else None


def _padded(text: str, value: Any, edges: Any, dilations: Any) -> str:
    pairs = zip(edges, dilations, strict=True)
    widths = ", ".join(sizes((*edge, dilation - 1)) for edge, dilation in pairs)
    return f"pad({text}, {value}, [{widths}])"


@rule("conv_general_dilated")
def _convolve(walk: Walk, x: Value, w: Value, *, dimension_numbers: Any, **p: Any) -> str | None:
    if p["batch_group_count"] != 1 or not 3 <= x.ndim <= 5:
        return None
    edges, dilations = [(0, 0), (0, 0), *p["padding"]], [1, 1, *p["lhs_dilation"]]
    inputs = _padded(f"{x}.permute{sizes(dimension_numbers[0])}", 0, edges, dilations)
    options = f"stride={sizes(p['window_strides'])}, dilation={sizes(p['rhs_dilation'])}"
    y = (
        f"F.conv{x.ndim - 2}d({inputs}, {w}.permute{sizes(dimension_numbers[1])}, {options}, "
        f"groups={size(p['feature_group_count'])})"
    )
    return f"{y}.float().permute{sizes(np.argsort(dimension_numbers[2]))}"


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _reduce_window(walk: Walk, x: Value, **p: Any) -> str:
    name = walk.equation.primitive.name.rpartition("_")[2]
    info = f"torch.iinfo({torch_dtype(x.dtype)})"
    low, high = map(number, (-np.inf, np.inf)) if x.is_float else (f"{info}.min", f"{info}.max")
    value, method = {"sum": ("0", "sum"), "max": (low, "amax"), "min": (high, "amin")}[name]
    window = ", ".join(sizes(p[f"window_{key}"]) for key in ("dimensions", "strides", "dilation"))
    inputs = _padded(x.text, value, p["padding"], p["base_dilation"])
    return own_dtype(f"windows({inputs}, {window}).{method}(-1)", x)


@rule("triangular_solve")
def _triangular_solve(walk: Walk, a: Value, b: Value, **p: Any) -> str | None:
    if not a.is_float:
        return None
    matrix, upper = f"{a}.float(){'.mT' * p['transpose_a']}", p["lower"] == p["transpose_a"]
    options = f"upper={upper}, left={p['left_side']}, unitriangular={p['unit_diagonal']}"
    return f"torch.linalg.solve_triangular({matrix}, {b}.float(), {options})"


@rule("fft")
def _fft(walk: Walk, x: Value, *, fft_type: Any, fft_lengths: tuple[Any, ...]) -> str:
    return f"torch.fft.{fft_type.name.lower()}n({x}{'.float()' * x.is_float}, {sizes(fft_lengths)})"


@rule("cholesky")
def _cholesky(walk: Walk, x: Value) -> str:
    return f"torch.linalg.cholesky({x})"


@rule("qr")
def _qr(walk: Walk, x: Value, *, pivoting: bool, full_matrices: bool, **_: Any) -> str | None:
    mode = "complete" if full_matrices else "reduced"
    return None if pivoting else f"torch.linalg.qr({x}, {mode!r})"


@rule("eigh")
def _eigh(walk: Walk, x: Value, *, lower: bool, **_: Any) -> str:
    return f"torch.linalg.eigh({x}, {'L' if lower else 'U'!r})[::-1]"


@rule("svd")
def _svd(walk: Walk, x: Value, *, full_matrices: bool, compute_uv: bool, **_: Any) -> str:
    return f"svd({x}, {full_matrices})" if compute_uv else f"[torch.linalg.svdvals({x})]"
