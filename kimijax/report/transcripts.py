"""Held-out episodes, as a page shows them."""

import re
from collections.abc import Iterator
from typing import Any

from kimijax.data.chat import Message
from kimijax.fit.layout import grouped
from kimijax.report.logs import RunLog
from kimijax.report.page import Passage, Transcript

_CHARACTERS = 2000
_MESSAGES = 24
_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")


def of_run(log: RunLog, step: int, when: str, most: int) -> list[Transcript]:
    """The first few of each environment, which are the same tasks at every step."""
    environments = grouped(log.transcripts(step), lambda episode: episode.environment)
    return [
        Transcript(
            f"{when}: {name}, task {number}",
            episode.error or f"reward {episode.reward:.3g}, {episode.status}",
            _abridged([[*_passages(message)] for message in episode.messages]),
        )
        for name, episodes in environments.items()
        for number, episode in enumerate(episodes[:most], 1)
    ]


def _abridged(messages: list[list[Passage]]) -> list[Passage]:
    if (hidden := len(messages) - _MESSAGES) > 0:
        gap = [Passage("", f"[{hidden} more messages]")]
        messages = [*messages[: _MESSAGES // 2], gap, *messages[-_MESSAGES // 2 :]]
    return [passage for message in messages for passage in message]


def _passages(message: Message) -> Iterator[Passage]:
    role, content = str(message.get("role")), message.get("content") or ""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if reasoning := message.get("reasoning_content"):
        yield Passage("reasoning", shortened(reasoning))
    if isinstance(content, list):
        yield from (_part(role, part) for part in content)
    elif content or not (calls or reasoning):
        yield Passage(role, shortened(content))
    for call in calls:
        yield Passage("call", shortened(f"{call['name']}({call['arguments']})"))


def _part(role: str, part: dict[str, Any]) -> Passage:
    """Only an image that the transcript itself holds is shown. No file or address is opened."""
    if part.get("type") == "text":
        return Passage(role, shortened(part["text"]))
    given = part.get("image_url") or part.get("image")
    url = given.get("url") if isinstance(given, dict) else given
    if isinstance(url, str) and _IMAGE.fullmatch(url):
        return Passage(role, "", image=url)
    return Passage(role, "[image]")


def shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]} [...]"
