"""The walk over a jaxpr, which asks a rule for the PyTorch of each primitive."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from kimijax.errors import Limit
from kimijax.export.translate.origins import Origin, Origins
from kimijax.export.translate.source import Statement
from kimijax.export.translate.values import Value, number, torch_dtype

CONSTANT = Limit("Numbers in a constant of a translated layer", 2**20, "Make it a parameter.")

Rule = Callable[..., str | Value | Sequence[Value] | None]
"""Takes the walk, the operands and the primitive's parameters. It returns an expression for the
results, or the results themselves, or None if it cannot translate this use of the primitive."""

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _needed(jaxpr: Any) -> list[Any]:
    """Return the equations that the results depend on. Stats, for one, are not among those."""
    needed, kept = {id(x) for x in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


class Walk:
    """Collects the statements of one function.

    Attributes:
        equation: the one whose rule is running.
        names: what the JAX source calls each variable.
        constants: the source of each array that is constant, shared by all functions of a file.
    """

    equation: Any = None
    is_in_gradient = False

    def __init__(self, origins: Origins, constants: list[str]) -> None:
        self.body: list[Statement] = []
        self.names: dict[str, str] = {}
        self._is_inlining = False
        self._origins, self.constants, self._count = origins, constants, itertools.count()
        self._origin: Origin | None = None
        self._computed: collections.ChainMap[str, list[str]] = collections.ChainMap()

    @property
    def result(self) -> Any:
        """The shape and dtype of the current equation's first result."""
        return self.equation.outvars[0].aval

    def run(
        self, closed: Any, operands: Sequence[Value], constants: Sequence[Value] | None = None
    ) -> list[Value]:
        """Translate a jaxpr in place. `constants` replace those that it has closed over."""
        jaxpr, outer = (
            getattr(closed, "jaxpr", closed),
            (self.equation, self._origin),
        )
        if constants is None:
            constants = list(map(self.constant, getattr(closed, "consts", ())))
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

        def read(x: Any) -> Value:
            return (
                self.constant(np.asarray(x.val, x.aval.dtype))
                if isinstance(x, Literal)
                else values[x]
            )

        for equation in _needed(jaxpr):
            own = None if self._is_inlining else self._origins.of_equation(equation)
            self.equation, self._origin = equation, own or outer[1]
            results = self._translate(list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        for variable, value in values.items():
            if name := self._origins.name_of(variable):
                self.names.setdefault(value.text, name)
        self.equation, self._origin = outer
        return list(map(read, jaxpr.outvars))

    def inline(self, jaxpr: Any, operands: Sequence[Value]) -> list[Value]:
        """A jitted function is traced once, so its operations may name another of its callers."""
        was_inlining, self._is_inlining = self._is_inlining, True
        results = self.run(jaxpr, operands)
        self._is_inlining = was_inlining
        return results

    def bind(self, *operands: Any) -> list[Any]:
        """Apply the current equation's primitive, in JAX."""
        primitive = self.equation.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(self.equation.params))
        return results if primitive.multiple_results else [results]

    def assign(self, text: str, like: Any) -> Value:
        return self.unpack(text, [like], unpacks=False)[0]

    def unpack(self, text: str, likes: Sequence[Any], unpacks: bool = True) -> list[Value]:
        if text not in self._computed:
            self._computed[text] = [self._variable() for _ in likes]
            self.body.append(Statement(self._computed[text], text, self._origin, unpacks))
        pairs = zip(self._computed[text], likes, strict=True)
        return [Value(name, like.shape, like.dtype) for name, like in pairs]

    def function(
        self, name: str, likes: Sequence[Any], body: Callable[[list[Value]], Sequence[Any]]
    ) -> str:
        """Define a nested function of arrays like these, which returns a list."""
        parameters = [Value(self._variable(), like.shape, like.dtype) for like in likes]
        outer, self.body, self._computed = self.body, [], self._computed.new_child()
        text = f"[{', '.join(map(format, body(parameters)))}]"
        inner, self.body, self._computed = self.body, outer, self._computed.parents
        names, variable = [each.text for each in parameters], self._variable()
        self.body.append(Statement([variable], text, self._origin, False, name, names, inner))
        return variable

    def constant(self, array: Any) -> Value:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return dataclasses.replace(
                self.refuse("it keeps a random key", [array])[0], known=array
            )
        if not (array := np.asarray(array)).ndim:
            return Value.of_number(number(array), array.dtype, array)
        if array.size > CONSTANT.most:
            refusal = CONSTANT.refusal(f"an array of shape {array.shape}")
            return self.refuse(str(refusal).removesuffix("."), [array])[0]
        entries = ", ".join(map(number, array.ravel()))
        source = f"torch.tensor([{entries}], dtype={torch_dtype(array.dtype)}, device='cpu')"
        source += f".view{array.shape}" * (array.ndim > 1)
        if source not in self.constants:
            self.constants.append(source)
        text = f"CONSTANTS[{self.constants.index(source)}].to(device)"
        return Value(text, array.shape, array.dtype, known=array)

    def _translate(self, operands: list[Value]) -> Sequence[Value]:
        equation = self.equation
        name, likes = equation.primitive.name, [x.aval for x in equation.outvars]
        is_key = (jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in (*operands, *likes))
        is_static = all(isinstance(size, int) for like in likes for size in like.shape)
        is_constant = is_static and operands and all(x.known is not None for x in operands)
        if is_constant and (name not in RULES or any(is_key)):
            return list(map(self.constant, self.bind(*(x.known for x in operands))))
        found = RULES[name](self, *operands, **equation.params) if name in RULES else None
        if found is None:
            use = "this use of " * (name in RULES)
            return self.refuse(f"{use}the operation {name} has no translation", likes)
        if isinstance(found, str):
            return self.unpack(found, likes, equation.primitive.multiple_results)
        return [found] if isinstance(found, Value) else found

    def refuse(self, cause: str, likes: Sequence[Any]) -> list[Value]:
        values = [Value(self._variable(), like.shape, like.dtype) for like in likes]
        if values:
            self.body.append(Statement([x.text for x in values], "", self._origin, fault=cause))
        return values

    def _variable(self) -> str:
        return f"_{next(self._count)}"
