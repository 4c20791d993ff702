"""The walk over a jaxpr, which asks a rule for the PyTorch of each primitive."""

import dataclasses
import functools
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
_FOLDED = {"add", "div", "exp", "log", "mul", "neg", "pow", "rsqrt", "sqrt", "sub"}
"""Of plain numbers, these are computed once, and not at each call."""

Rule = Callable[..., str | Value | Sequence[Value] | None]
"""Takes the walk, the operands and the primitive's parameters. It returns an expression for the
results, or the results themselves, or None if it cannot translate this use of the primitive."""

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def bind(equation: Any, *operands: Any) -> list[Any]:
    """Apply an equation's primitive, in JAX."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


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
        self._computed: dict[str, list[str]] = {}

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
            like = x.aval
            return (
                self.constant(np.asarray(x.val, like.dtype))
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
        # It reuses nothing from outside, since a gradient runs after those names have moved on.
        outer, self.body, self._computed = (self.body, self._computed), [], {}
        text = f"[{', '.join(map(format, body(parameters)))}]"
        inner, (self.body, self._computed) = self.body, outer
        names, variable = [each.text for each in parameters], self._variable()
        self.body.append(Statement([variable], text, self._origin, False, name, names, inner))
        return variable

    def constant(self, array: Any) -> Value:
        return dataclasses.replace(self._spelled(array), evaluate=lambda: array)

    def _spelled(self, array: Any) -> Value:
        if _is_key(array):
            return self.refuse("it keeps a random key", [array])[0]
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
        return Value(
            f"CONSTANTS[{self.constants.index(source)}].to(device)", array.shape, array.dtype
        )

    def _translate(self, operands: list[Value]) -> Sequence[Value]:
        """What has no rule, or uses a random key, is computed here if its operands are constant."""
        equation = self.equation
        name, likes = equation.primitive.name, [x.aval for x in equation.outvars]
        inputs = [x.evaluate for x in operands if x.evaluate]
        is_static = not any(map(jax.export.is_symbolic_dim, jax.tree.leaves(equation.params)))
        is_static &= all(isinstance(size, int) for like in likes for size in like.shape)
        if not is_static or len(inputs) < len(operands):
            return self._by_rule(operands)
        evaluate = functools.cache(lambda: bind(equation, *(each() for each in inputs)))
        is_number = all(not like.shape for like in likes) and all(x.number for x in operands)
        if (
            name not in RULES
            or any(map(_is_key, (*operands, *likes)))
            or (is_number and name in _FOLDED)
        ):
            return list(map(self.constant, evaluate()))
        return [
            dataclasses.replace(x, evaluate=functools.partial(lambda n: evaluate()[n], place))
            for place, x in enumerate(self._by_rule(operands))
        ]

    def _by_rule(self, operands: list[Value]) -> Sequence[Value]:
        equation = self.equation
        name, likes = equation.primitive.name, [x.aval for x in equation.outvars]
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
