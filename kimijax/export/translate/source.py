"""Statements of PyTorch, and their tidying into source that reads well.

A translation assigns each value once, to a variable such as `_17`. Tidying drops what is unused,
folds what is used once into its user, and names the rest as the JAX source did.
"""

import ast
import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence, Set

from kimijax.export.translate.origins import Origin

_VARIABLE = re.compile(r"(?<![\w.'\"])_\d+\b")
_PRODUCT = re.compile(r"matrix\((self\.\w+)\)")
_WIDTH = 100


class UntranslatableError(Exception):
    """Its arguments are the cause, and the `Origin` if that is known."""


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]


@dataclasses.dataclass
class Statement:
    """An assignment, or with a `body` a nested function whose `text` is what it returns.

    Attributes:
        unpacks: whether the text gives a sequence, with an entry for each target.
        name: for a nested function.
        fault: why it cannot be written. That matters only if its result is used.
    """

    targets: list[str]
    text: str
    origin: Origin | None = None
    unpacks: bool = False
    name: str | None = None
    parameters: Sequence[str] = ()
    body: "list[Statement] | None" = None
    fault: str | None = None

    def reads(self) -> list[str]:
        inner = [name for each in self.body or () for name in each.reads()]
        return inner + _VARIABLE.findall(self.text)


def written(
    body: list[Statement],
    results: Sequence[str],
    wishes: Mapping[str, str],
    taken: Set[str],
    depth: int,
) -> list[str]:
    """Return the lines of a function's body, which ends in the statements `results`.

    Variables get the names in `wishes`, as far as those are not `taken` or in use.
    """
    ending = [Statement([], text) for text in results]
    body = _folded(_live([*body, *ending]), _WIDTH - 4 * depth - 12)
    return list(_lines(body, {}, wishes, taken, depth))


def _live(body: list[Statement]) -> list[Statement]:
    needed, kept = set[str](), []
    for each in reversed(body):
        if each.targets and needed.isdisjoint(each.targets):
            continue
        if each.fault:
            raise UntranslatableError(each.fault, each.origin)
        if each.body is not None:
            inner = _live([*each.body, Statement([], f"return {each.text}")])
            each = dataclasses.replace(each, body=inner, text="")
        needed.update(each.reads())
        kept.append(each)
    return kept[::-1]


def _folded(body: list[Statement], width: int) -> list[Statement]:
    """Fold each value that is used once into its user, within one line of the JAX source."""
    uses = collections.Counter(name for each in body for name in each.reads())
    foldable: dict[str, Statement] = {}
    kept: dict[int, Statement] = {}
    for each in body:
        if each.body is not None:
            each = dataclasses.replace(each, body=_folded(each.body, width - 4))
        for name in _VARIABLE.findall(each.text):
            if (part := foldable.get(name)) and _may_join(part, each):
                text = _tidy(re.sub(rf"\b{name}\b", lambda _, p=part: f"({p.text})", each.text))  # type: ignore[misc]
                if len(text) <= width:
                    each = dataclasses.replace(each, text=text, origin=each.origin or part.origin)
                    del kept[id(part)]
        kept[id(each)] = each
        if len(each.targets) == 1 and not each.unpacks and each.body is None:
            foldable |= {name: each for name in each.targets if uses[name] == 1}
    return list(kept.values())


def _may_join(part: Statement, user: Statement) -> bool:
    is_returned = not user.targets and part.origin and part.origin.source.startswith("return")
    return part.origin == user.origin or bool(is_returned and not user.origin)


class _Linear(ast.NodeTransformer):
    """Turns `x @ matrix(self.layer)` into a call of the layer."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.MatMult) and (m := _PRODUCT.fullmatch(ast.unparse(node.right))):
            return ast.Call(ast.parse(m[1], mode="eval").body, [node.left], [])
        return node


def _tidy(text: str) -> str:
    """Drop the brackets that are not needed."""
    return re.sub(r"^return \((.*[^,])\)$", _bare, ast.unparse(_Linear().visit(ast.parse(text))))


def _bare(found: re.Match[str]) -> str:
    returned = ast.parse(found[0]).body[0]
    is_tuple = isinstance(returned, ast.Return) and isinstance(returned.value, ast.Tuple)
    return f"return {found[1]}" if is_tuple else found[0]


def _lines(
    body: list[Statement],
    outer: Mapping[str, str],
    wishes: Mapping[str, str],
    taken: Set[str],
    depth: int,
) -> Iterator[str]:
    """A name is given again once its value has had its last use."""
    names, last_use, indent = dict(outer), _last_uses(body), "    " * depth
    previous = None

    def give(variable: str, wish: str, place: int, into: dict[str, str]) -> str:
        """Choose a name that nothing in `into` still needs after this place."""
        live = {name for key, name in into.items() if last_use.get(key, len(body)) > place}
        live |= {*outer.values(), *taken}
        choices = itertools.chain([wish], (f"{wish}_{count}" for count in itertools.count(2)))
        into[variable] = next(name for name in choices if name not in live)
        return into[variable]

    for place, each in enumerate(body):
        if each.origin and each.origin.source and each.origin != previous and each.body is None:
            yield from (f"{indent}# {line}".rstrip() for line in each.origin.source.splitlines())
            previous = each.origin
        if each.body is not None:
            function = give(each.targets[0], each.name or "function", place - 1, names)
            inner = {key: name for key, name in names.items() if last_use.get(key, place) >= place}
            parameters = [
                give(name, wishes.get(name, "tmp"), -1, inner) for name in each.parameters
            ]
            yield from ("", f"{indent}def {function}({', '.join(parameters)}):")
            yield from (*_lines(each.body, inner, wishes, taken, depth + 1), "")
            continue
        text = _tidy(_VARIABLE.sub(lambda found: names[found[0]], each.text))
        targets = [
            give(name, wishes.get(name, "tmp"), place, names) if name in last_use else "_"
            for name in each.targets
        ]
        left = ", ".join(targets) if len(targets) > 1 or not each.unpacks else f"[{targets[0]}]"
        yield f"{indent}{left} = {text}" if targets else f"{indent}{text}"


def _last_uses(body: list[Statement]) -> dict[str, int]:
    """What a nested function reads is in use for as long as that function is."""
    last: dict[str, int] = {}
    for place, each in reversed(list(enumerate(body))):
        until = place if each.body is None else last[each.targets[0]]
        for name in each.reads():
            last[name] = max(last.get(name, until), until)
    return last
