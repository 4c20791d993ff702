"""Episodes of an agent that speaks only the API, kept as the ids that were read and sampled."""

import collections
import dataclasses
import re
from pathlib import Path
from typing import Any

from kimijax.config.base import Raw
from kimijax.data.chat import Message
from kimijax.data.chat.messages import checked_messages, count_images
from kimijax.errors import Limit, UserError
from kimijax.rollouts import Dialogue, Episode, Group, save_groups
from kimijax.rollouts.built_in import Outside
from kimijax.serve.prompts import Prompter
from kimijax.serve.protocol import ChatBody, RefusalError
from kimijax.serve.responses import ChatChoice

_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)

OPEN_TOKENS = Limit(
    "Tokens in the recorded episodes that have no reward yet", 2**25, "Finish some of them."
)


@dataclasses.dataclass(frozen=True)
class Turn:
    """A request under way. It goes on from the first `known` ids of `context`, if any."""

    name: str
    asked: Dialogue
    choice: ChatChoice
    context: Episode | None
    known: int


class Gateway:
    """An agent may drop or rewrite its history, so one name has an `Episode` for each context."""

    def __init__(self, folder: Path, prompter: Prompter) -> None:
        self._folder, self._prompter = folder, prompter
        self._outside = Outside()
        self._open: dict[str, list[Episode]] = {}
        self._tokens: collections.Counter[str] = collections.Counter()

    async def begin(self, name: str, body: ChatBody) -> Turn:
        self._check_free(name)
        OPEN_TOKENS.check(self._tokens.total(), name)
        prompter, messages = self._prompter, checked_messages(body.messages)
        if body.n > 1 or count_images(messages):
            raise UserError("An episode records one reply at a time, to text. Remove n or images.")
        asked = Dialogue(messages, prompter.tools(body), body.thinks(prompter.thinking))
        fitting = (e for e in self._open.get(name, ()) if self._continues(e, asked, body))
        context = max(fitting, key=lambda episode: len(episode.messages), default=None)
        known, seen = (list(context.dialogue.ids), len(context.messages)) if context else ([], 0)

        def prepare() -> ChatChoice:
            if not known:
                return prompter.chat_choices(body)[0]
            reply, new = messages[seen - 1], messages[seen:]
            prompter.check_messages(new)
            more = prompter.chat.after_reply(reply, new, thinking=asked.thinking)
            return prompter.chat_choices(body, known + more)[0]

        return Turn(name, asked, await prompter.aside(prepare), context, len(known))

    def record(self, turn: Turn) -> None:
        """Where another request has gone on from the same place meanwhile, this one branches."""
        self._check_free(turn.name)
        choice, asked, episode = turn.choice, turn.asked, turn.context
        if episode is None or len(episode.dialogue.ids) != turn.known:
            episode = Episode(self._outside, {"name": turn.name}, given=len(asked.messages))
            episode.temperature = choice.request.temperature or 1
            episode.dialogue = Dialogue([], asked.tools, asked.thinking)
            self._open.setdefault(turn.name, []).append(episode)
        dialogue = episode.dialogue
        self._tokens[turn.name] += (
            len(choice.request.prompt) + len(choice.tokens) - len(dialogue.ids)
        )
        dialogue.extend(choice.request.prompt[len(dialogue.ids) :])
        dialogue.encoded, dialogue.reply_start = len(asked.messages), len(dialogue.ids)
        dialogue.extend(choice.tokens, choice.logprobs)
        dialogue.messages += [*asked.messages[len(dialogue.messages) :], choice.message]
        episode.turns, episode.tokens = episode.turns + 1, episode.tokens + len(choice.tokens)
        episode.status = "length" if choice.finish == "length" else "done"

    def finish(self, name: str, reward: float) -> Raw:
        self._check_free(name)
        if name not in self._open:
            raise RefusalError(404, f"Nothing has been recorded for {name}. Check the name.")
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

    def _check_free(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise UserError("Name an episode with up to 128 letters, digits, dots and dashes.")
        if (self._folder / f"{name}.json").exists():
            raise RefusalError(409, f"The episode {name} is finished. Choose another name.")

    def _continues(self, episode: Episode, asked: Dialogue, body: ChatBody) -> bool:
        return (
            episode.dialogue.ids[-1] in self._prompter.chat.stop_ids
            and episode.temperature == (body.temperature or 1)
            and goes_on_from(episode.dialogue, asked)
        )


def goes_on_from(old: Dialogue, asked: Dialogue) -> bool:
    """Whether a request only adds messages."""
    count = len(old.messages)
    return (
        (old.tools, old.thinking) == (asked.tools, asked.thinking)
        and count < len(asked.messages)
        and [*map(_gist, old.messages)] == [*map(_gist, asked.messages[:count])]
    )


def _gist(message: Message) -> tuple[Any, ...]:
    """Without the reasoning, which many clients do not send back."""
    calls = [(call.get("id") or "", call["function"]) for call in message.get("tool_calls", ())]
    about = (message.get(key) for key in ("role", "name", "tool_call_id", "content"))
    return (*about, calls)
