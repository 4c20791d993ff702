"""The values of a traced function, and how Python spells sizes, numbers and dtypes."""

import ast
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_LARGEST = 3.38e38  # bfloat16's, since PyTorch refuses a number that its tensor cannot hold
_WIDENED = {"uint16": 0xFFFF, "uint32": 0xFFFFFFFF}
"""PyTorch has little arithmetic for these, so they are held in int64, under a mask."""


@dataclasses.dataclass(frozen=True)
class Value:
    """An array of the traced function. It formats as its `text`, or with ":n" as any `number`.

    Attributes:
        text: a name, or an expression that needs no brackets around it.
        number: an expression for a Python number that it equals.
        loose: a smaller value that broadcasts to it.
        known: the number itself, if it is a constant.
        evaluate: computes its contents, if they are constant.
        is_layer: whether it is the matrix of a linear layer, whose products may take 16 bits.
    """

    text: str
    shape: tuple[Any, ...]
    dtype: Any
    number: str | None = None
    loose: "Value | None" = None
    known: Any = None
    evaluate: Callable[[], Any] | None = None
    is_layer: bool = False

    def __format__(self, style: str) -> str:
        return f"({self.number})" if style == "n" and self.number else self.text

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in str(self.dtype)

    @classmethod
    def of_number(cls, text: str, dtype: Any, known: Any = None) -> "Value":
        return cls(f"torch.tensor({text}, {placed(dtype)})", (), dtype, text, known=known)


def number(value: Any) -> str:
    """Spell a scalar in the fewest digits that give it back."""
    if not isinstance(value, bool | int | float | np.generic | np.ndarray):
        return size(value)
    value = np.asarray(value)
    if value.dtype.kind in "biuc":
        return repr(value.item())
    if not math.isfinite(real := float(value)):
        return repr(real).replace("inf", "torch.inf").replace("nan", "torch.nan")
    shortest = float(str(value)) if value.dtype == np.float32 else real
    return repr(min(max(shortest, -_LARGEST), _LARGEST))


class _Operators(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        operator = {"floordiv": ast.FloorDiv(), "mod": ast.Mod()}.get(ast.unparse(node.func))
        return ast.BinOp(node.args[0], operator, node.args[1]) if operator else node


def size(dimension: Any) -> str:
    """Spell a size, which may be an expression in the symbols of the trace."""
    return ast.unparse(_Operators().visit(ast.parse(str(dimension).replace("^", "**"))))


def sizes(dimensions: Iterable[Any]) -> str:
    return f"({''.join(f'{size(each)}, ' for each in dimensions)})"


def listed(values: Iterable[Any], style: str = "") -> str:
    return f"[{', '.join(format(each, style) for each in values)}]"


def torch_dtype(dtype: Any) -> str:
    return "torch.int64" if str(dtype) in _WIDENED else f"torch.{dtype}"


def placed(dtype: Any) -> str:
    """Return the arguments that make a new tensor of this dtype beside the others."""
    return f"dtype={torch_dtype(dtype)}, device=device"


def wrapped(text: str, dtype: Any) -> str:
    """Let an unsigned result overflow as it does in JAX."""
    return f"({text}) & {_WIDENED[str(dtype)]}" if str(dtype) in _WIDENED else text


def cast(text: str, dtype: Any) -> str:
    method = {"float32": "float()", "int32": "int()", "bool": "bool()"}.get(str(dtype))
    return wrapped(f"({text}).{method or f'to({torch_dtype(dtype)})'}", dtype)
