"""Parsing a reply from its token ids, all at once or as they are sampled.

Only control tokens give it structure, so a reply that spells one out in text is just text.
"""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

from kimijax.data.chat.messages import Message
from kimijax.data.chat.template import END_THINK, THINK, Controls
from kimijax.data.tokenizer.base import Tokenizer

CALL = "<|tool_call_begin|>"

# The state machine: from the part of a reply that is being read and a control token, to the next.
_NEXT = {
    ("start", THINK): "reasoning_content",
    ("reasoning_content", END_THINK): "content",
    ("start", "<|tool_calls_section_begin|>"): "section",
    ("reasoning_content", "<|tool_calls_section_begin|>"): "section",
    ("content", "<|tool_calls_section_begin|>"): "section",
    ("section", CALL): "id",
    ("id", "<|tool_call_argument_begin|>"): "arguments",
    ("arguments", "<|tool_call_end|>"): "section",
    ("section", "<|tool_calls_section_end|>"): "content",
}

Delta = dict[str, Any]
"""A delta is what a streamed chunk of OpenAI's API adds to the message."""


class Parser:
    """A streaming parser that accepts any ids. It ignores a control token that is out of place.

    Attributes:
        message: the reply so far.
        stopped: whether a stop token has come. Nothing after it is read.
    """

    def __init__(
        self, tokenizer: Tokenizer, controls: Controls, stop: Collection[int], *, reasoning: bool
    ) -> None:
        self.message: Message = {"role": "assistant", "content": ""}
        self.stopped = False
        self._tokenizer, self._controls, self._stop = tokenizer, controls, stop
        self._part = "reasoning_content" if reasoning else "start"
        self._id = ""
        self._context: list[int] = []
        self._held: list[int] = []

    def feed(self, ids: Iterable[int], *, last: bool = False) -> list[Delta]:
        """Return what these ids add. Part of a character is held back, unless they are the last."""
        deltas: list[Delta] = []
        for name, run in itertools.groupby(map(int, ids), self._controls.name):
            if self.stopped:
                break
            if name is None:
                self._held += run
                continue
            deltas += self._release(whole=True)
            self._context = []
            self.stopped = self._controls.ids[name] in self._stop
            if part := _NEXT.get((self._part, name)):
                deltas += self._enter(part)
        return deltas + self._release(whole=last)

    def _enter(self, part: str) -> list[Delta]:
        self._part, identity, self._id = part, self._id.strip(), ""
        if part != "arguments":
            return []
        name = identity.removeprefix("functions.").rsplit(":", 1)[0] or "unnamed"
        calls = self.message.setdefault("tool_calls", [])
        function = {"name": name, "arguments": ""}
        calls.append({"id": identity, "type": "function", "function": function})
        return [{"tool_calls": [{"index": len(calls) - 1, **calls[-1], "function": {**function}}]}]

    def _release(self, *, whole: bool) -> list[Delta]:
        """Decode the held ids after their context, as some decoders drop a text's leading space."""
        if not self._held:
            return []
        text = self._tokenizer.decode(self._context + self._held)
        if text.endswith("\ufffd") and not whole:
            return []
        text = text[len(self._tokenizer.decode(self._context)) :]
        self._context, self._held = self._held, []
        if not text or self._part == "section":
            return []
        if self._part == "id":
            self._id += text
            return []
        if self._part == "arguments":
            calls = self.message["tool_calls"]
            calls[-1]["function"]["arguments"] += text
            return [{"tool_calls": [{"index": len(calls) - 1, "function": {"arguments": text}}]}]
        self._part = "content" if self._part == "start" else self._part
        self.message[self._part] = self.message.get(self._part, "") + text
        return [{self._part: text}]
