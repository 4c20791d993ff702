"""The gateway records a black-box agent's episodes, as the ids that were read and sampled."""

import collections
import dataclasses
import re
from pathlib import Path
from typing import Any

from kimijax.config.base import Raw
from kimijax.data.chat import Message
from kimijax.data.chat.images import count_images
from kimijax.data.chat.messages import checked_messages
from kimijax.errors import Limit, UserError
from kimijax.rollouts import Episode, Group, save_groups
from kimijax.rollouts.built_in import Outside
from kimijax.rollouts.policies.base import Dialogue
from kimijax.serve.prompts import RequestBuilder
from kimijax.serve.protocol import ChatBody, HttpError
from kimijax.serve.responses import ChatChoice

_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)

OPEN_TOKENS = Limit(
    "Tokens in the recorded episodes that have no reward yet", 2**25, "Finish some of them."
)


@dataclasses.dataclass(frozen=True)
class Turn:
    """A request in progress. It continues the first `known` ids of `context`, if it has one."""

    name: str
    request: Dialogue
    choice: ChatChoice
    context: Episode | None
    known: int


class Gateway:
    """An agent may drop or rewrite its history, so one name has an `Episode` for each context."""

    def __init__(self, folder: Path, builder: RequestBuilder) -> None:
        self._folder, self._builder = folder, builder
        self._outside = Outside()
        self._open: dict[str, list[Episode]] = {}
        self._tokens: collections.Counter[str] = collections.Counter()

    async def begin(self, name: str, body: ChatBody) -> Turn:
        self._check_name(name)
        OPEN_TOKENS.check(self._tokens.total(), name)
        builder, messages = self._builder, checked_messages(body.messages)
        if body.n > 1 or count_images(messages):
            raise UserError("An episode records one reply at a time, to text. Remove n or images.")
        request = Dialogue(messages, builder.tools(body), body.thinks(builder.thinking))
        fitting = (e for e in self._open.get(name, ()) if self._continues(e, request, body))
        context = max(fitting, key=lambda episode: len(episode.messages), default=None)
        known, seen = (list(context.dialogue.ids), len(context.messages)) if context else ([], 0)

        def prepare() -> ChatChoice:
            if not known:
                return builder.chat_choices(body)[0]
            reply, new = messages[seen - 1], messages[seen:]
            builder.check_messages(new)
            more = builder.chat.after_reply(reply, new, thinking=request.thinking)
            return builder.chat_choices(body, known + more)[0]

        return Turn(name, request, await builder.in_pool(prepare), context, len(known))

    def record(self, turn: Turn) -> None:
        """Append a turn, or branch if another request has continued its context meanwhile."""
        self._check_name(turn.name)
        choice, request, episode = turn.choice, turn.request, turn.context
        if episode is None or len(episode.dialogue.ids) != turn.known:
            episode = Episode(self._outside, {"name": turn.name}, given=len(request.messages))
            episode.temperature = choice.request.temperature or 1
            episode.dialogue = Dialogue([], request.tools, request.thinking)
            self._open.setdefault(turn.name, []).append(episode)
        dialogue = episode.dialogue
        new_prompt = choice.request.prompt[len(dialogue.ids) :]
        self._tokens[turn.name] += len(new_prompt) + len(choice.tokens)
        dialogue.extend(new_prompt)
        dialogue.encoded, dialogue.reply_start = len(request.messages), len(dialogue.ids)
        dialogue.extend(choice.tokens, choice.logprobs)
        dialogue.messages += [*request.messages[len(dialogue.messages) :], choice.message]
        episode.turns, episode.tokens = episode.turns + 1, episode.tokens + len(choice.tokens)
        episode.status = "length" if choice.finish_reason == "length" else "done"

    def finish(self, name: str, reward: float) -> Raw:
        self._check_name(name)
        if name not in self._open:
            raise HttpError(404, f"Nothing has been recorded for {name}. Check the name.")
        episodes = self._open[name]
        for episode in episodes:
            episode.reward = reward
        self._save(name)
        return {"name": name, "contexts": len(episodes), "tokens": sum(e.tokens for e in episodes)}

    def close(self) -> None:
        """Keep the episodes that were never given a reward, marked as cancelled."""
        for name, episodes in list(self._open.items()):
            for episode in episodes:
                episode.status = "cancelled"
            self._save(name)

    def _save(self, name: str) -> None:
        save_groups(self._folder / f"{name}.json", [Group(self._open[name], finished=True)])
        del self._open[name], self._tokens[name]

    def _check_name(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise UserError("Name an episode with up to 128 letters, digits, dots and dashes.")
        if (self._folder / f"{name}.json").exists():
            raise HttpError(409, f"The episode {name} is finished. Choose another name.")

    def _continues(self, episode: Episode, request: Dialogue, body: ChatBody) -> bool:
        return (
            episode.dialogue.ids[-1] in self._builder.chat.stop_ids
            and episode.temperature == (body.temperature or 1)
            and is_continuation(episode.dialogue, request)
        )


def is_continuation(old: Dialogue, request: Dialogue) -> bool:
    """Return whether a request only adds messages."""
    count = len(old.messages)
    return (
        (old.tools, old.thinking) == (request.tools, request.thinking)
        and count < len(request.messages)
        and [*map(_comparable, old.messages)] == [*map(_comparable, request.messages[:count])]
    )


def _comparable(message: Message) -> tuple[Any, ...]:
    """Leave out the reasoning, which many clients do not send back."""
    calls = [(call.get("id") or "", call["function"]) for call in message.get("tool_calls", ())]
    about = (message.get(key) for key in ("role", "name", "tool_call_id", "content"))
    return (*about, calls)
