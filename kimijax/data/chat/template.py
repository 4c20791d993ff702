"""Running a chat template, which is someone else's code, as transformers does: in a sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from kimijax.data.chat.messages import Declaration
from kimijax.data.tokenizer.kimi import kimi_template
from kimijax.errors import UserError

# transformers' own tag, which marks text and writes none.
_GENERATION_TAG = re.compile(r"(?<=\{%)([-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def render(source: str, **variables: Any) -> str:
    try:
        return _compiled(source).render(variables)
    except Exception as error:  # A template can raise whatever its expressions can.
        raise UserError(
            f"The chat template failed on these messages or tools: {error}. "
            "Give them in the form that the model expects."
        ) from error


def typescript(tools: Sequence[Declaration]) -> str:
    """Tools as Kimi K2.5 declares them. The same ones come with every episode of a task."""
    return _typescript(json.dumps(tools))


@functools.lru_cache(maxsize=64)
def _typescript(tools: str) -> str:
    message = render(kimi_template(), messages=[], tools=json.loads(tools))
    return message.partition("<|im_middle|>")[2].removesuffix("<|im_end|>")


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    return sandbox.from_string(plain)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
