"""Running a chat template in a sandbox, and keeping messages from spelling control tokens.

Before the template sees a message, each character that could begin a control token is swapped for
a secret code. So any control token that is spelled out in the result came from the template.
"""

import datetime
import functools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tokenizers import AddedToken

from kimijax.data.chat.messages import Declaration
from kimijax.data.sources.readers import well_formed
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.data.tokenizer.kimi import kimi_template
from kimijax.errors import UserError

THINK, END_THINK = "<think>", "</think>"
# Letters and digits pass through `trim`, `tojson` and `repr` unchanged.
_SECRET = uuid.uuid4().hex
_CODE = re.compile(f"{_SECRET}([0-9a-f]{{6}})")
_ANCHOR = f"\uffff{_SECRET}"
_CACHED = 2**13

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
    """Declare tools in TypeScript, as Kimi K2.5 does. It is cached, as episodes repeat them."""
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


class Controls:
    """The control tokens: all special tokens, and any other added tokens that a template writes."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        written = template + THINK + END_THINK
        tokens = {
            index: token
            for index, token in tokenizer.added_tokens.items()
            if token.special or (token.content.strip() and token.content in written)
        }
        self.ids = {token.content: index for index, token in tokens.items()}
        self._names = {index: name for name, index in self.ids.items()}
        self._eats_left = {token.content for token in tokens.values() if token.lstrip}
        self._eats_right = {token.content for token in tokens.values() if token.rstrip}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self._longest = len(longest_first[0])
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._openers = re.compile("|".join({re.escape(name[0]) for name in self.ids}))
        self._stems = {name[:end] for name in self.ids for end in range(1, len(name))}
        # Some tokenizers put a space before a text, but not before what follows an added token.
        added = [AddedToken(t.content, special=True) for t in tokens.values() if not t.special]
        self._text = tokenizer.extended([*added, AddedToken(_ANCHOR, normalized=False)])
        # Roles, system prompts and declarations come again and again.
        self._recent = functools.lru_cache(256)(self._encode_run)

    def name(self, index: int) -> str | None:
        return self._names.get(index)

    def hide(self, value: Any) -> Any:
        """Escape a JSON value so that no text spells a control token, even with what follows it."""
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if not isinstance(value, str) or not self._openers.search(value):
            return value
        end = len(value.rstrip())

        def swapped(opener: re.Match[str]) -> str:
            at = opener.start()
            unfinished = end - at < self._longest and value[at:end] in self._stems
            hidden = unfinished or self.pattern.match(value, at)
            return f"{_SECRET}{ord(opener[0]):06x}" if hidden else opener[0]

        return self._openers.sub(swapped, value)

    def reveal(self, text: str) -> str:
        return well_formed(_CODE.sub(lambda code: chr(int(code[1], 16)), text))

    def encode(self, text: str, after: str | None = None) -> list[int]:
        """Encode what a template wrote, from its start or from `after` a control token."""
        pieces, ids = self.pattern.split(text), list[int]()
        names = pieces[1::2]
        for left, run, right in zip([after, *names], pieces[::2], [*names, None], strict=True):
            run = run.lstrip() if left in self._eats_right else run
            run = run.rstrip() if right in self._eats_left else run
            ids += (self._recent if len(run) < _CACHED else self._encode_run)(run, bool(left))
            ids += [self.ids[right]] if right else []
        return ids

    def _encode_run(self, run: str, follows_token: bool) -> list[int]:
        if follows_token:
            return self._text.encode(_ANCHOR + self.reveal(run))[1:]
        return self._text.encode(self.reveal(run))
