"""Writing layers_kimijax.py, from the methods that were translated for each part."""

import itertools
import pprint
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from more_itertools import map_reduce

from kimijax.export.translate.parts import Part
from kimijax.export.translate.shipped import FUNCTIONS
from kimijax.export.translate.supplied import Supplied

FILE = "layers_kimijax.py"

_HEADING = '''\
"""The layers of this model, translated from JAX by kimijax.

Each comment is the JAX statement that the lines below it compute, or differentiate. `forward` takes
whole sequences, and `decode` continues them from a cache. Lengths are padded to MULTIPLES.
"""

import torch
import torch.nn.functional as F
'''


class Class(NamedTuple):
    part: Part
    methods: tuple[str, ...]
    supplied: Supplied | None


def files_of(
    classes: Mapping[str, Class],
    multiples: Mapping[str, int | None],
    float32: Sequence[str],
    constants: Sequence[str],
    norm_eps: float,
) -> dict[str, str]:
    """Return the text of each file by its name. `classes` are by their names in the model."""
    distinct = list(dict.fromkeys(classes.values()))
    names = dict(zip(distinct, _names(distinct), strict=True))
    sources = dict.fromkeys(each.supplied.source for each in distinct if each.supplied)
    modules = {text: f"supplied_{number}_kimijax" for number, text in enumerate(sources)}
    body = "\n\n\n".join("\n".join(_class(names[each], each, norm_eps)) for each in distinct)
    code = re.sub(r"(?m)^ *#.*", "", body)
    used = map_reduce(re.findall(r"(?<![\w.])(\w+)[()]", code), FUNCTIONS.get, reducefunc=set)
    imports = [
        f"from .{module} import {', '.join(sorted(used[module]))}"
        for module in sorted(filter(None, used))
    ]
    for each in distinct:
        if own := each.supplied:
            imports += [f"from .{modules[own.source]} import {own.name} as Supplied{names[each]}"]
    tables = [
        "PARTS = {",
        *(f"    {path!r}: {names[each]}," for path, each in classes.items()),
        "}",
        f"MULTIPLES = {dict(multiples)}",
        f"FLOAT32 = {list(float32)}  # These weights stay in float32.",
    ]
    if "CONSTANTS[" in code:
        wrap = textwrap.TextWrapper(
            100, "    ", "        ", break_long_words=False, break_on_hyphens=False
        )
        tables += ["CONSTANTS = [", *(wrap.fill(f"{source},") for source in constants), "]"]
    text = "\n".join([_HEADING, *imports, "", "", body, "", "", *tables, ""])
    return {FILE: text} | {f"{module}.py": source for source, module in modules.items()}


def _names(classes: Sequence[Class]) -> Iterator[str]:
    """One JAX class becomes several, if its layers differ in settings or in what they share."""
    taken = {*FUNCTIONS, "F", "CONSTANTS", "FLOAT32", "MULTIPLES", "PARTS"}
    for each in classes:
        stem = type(each.part.module).__name__
        choices = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        taken.add(name := next(choice for choice in choices if choice not in taken))
        yield name


def _class(name: str, own: Class, norm_eps: float) -> Iterator[str]:
    part = own.part
    yield f"class {name}({f'Supplied{name}, ' * bool(own.supplied)}Translated):"
    for key, value in {
        "settings": part.settings,
        "norm_eps": norm_eps,
        "initial": part.initial,
    }.items():
        text = pprint.pformat(value, width=100 - len(key) - 7, sort_dicts=False)
        yield f"    {key} = " + text.replace("\n", "\n" + " " * (len(key) + 7))
    yield from ("", "    def __init__(self):", "        super().__init__()")
    yield from (f"        {line}" for line in part.declarations)
    for method in own.methods:
        yield from ("", method)
