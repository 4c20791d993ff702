"""What writes the replies: the protocol, and the policies that work in token ids."""

import abc
import dataclasses
import inspect
from array import array
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from kimijax.config.vision import PatchConfig
from kimijax.data import load_tokenizer
from kimijax.data.chat import Chat, Message
from kimijax.data.chat.images import PAD, images_of, item_of, placed
from kimijax.data.chat.messages import Declaration
from kimijax.errors import UserError
from kimijax.patches import Item, Placed


@dataclasses.dataclass(slots=True)
class Dialogue:
    """A conversation, and the very ids that a policy has read and sampled in it, if it shows them.

    Attributes:
        sampled: 1 for each id that the policy chose, and 0 for prompts and tool results.
        logprobs: of each sampled id, under the weights and the temperature of that moment.
        media: the images among the ids, as the tower was given them.
        encoded: how many of the messages the ids hold, before the latest reply.
        reply_start: where in the ids the latest reply begins.
    """

    messages: list[Message] = dataclasses.field(default_factory=list)
    tools: Sequence[Declaration] = ()
    thinking: bool = True
    ids: "array[int]" = dataclasses.field(default_factory=lambda: array("i"), repr=False)
    sampled: bytearray = dataclasses.field(default_factory=bytearray, repr=False)
    logprobs: "array[float]" = dataclasses.field(default_factory=lambda: array("f"), repr=False)
    encoded: int = 0
    reply_start: int = 0
    media: list[Placed] = dataclasses.field(default_factory=list, repr=False)

    @property
    def patches(self) -> int:
        return sum(item.patches for _, item in self.media)

    def extend(self, ids: Sequence[int], logprobs: Sequence[float] | None = None) -> None:
        self.ids.extend(ids)
        self.sampled.extend(bytes([logprobs is not None]) * len(ids))
        self.logprobs.extend([0.0] * len(ids) if logprobs is None else logprobs)


class Sampling(NamedTuple):
    """A policy that can go on with a reply later stops after `pause_after` tokens.

    One that cuts up images itself gives no reply once the dialogue's pass `max_patches`.
    """

    max_tokens: int
    temperature: float = 1.0
    seed: int = 0
    pause_after: int | None = None
    max_patches: int | None = None


class Reply(NamedTuple):
    """The whole message so far, and how many tokens this call added to it."""

    message: Message
    finish: Literal["stop", "length", "paused"]
    tokens: int


class Policy(Protocol):
    async def reply(self, dialogue: Dialogue, sampling: Sampling) -> Reply:
        """The assistant's next message. The caller adds it to the dialogue, unless it is paused."""


class TokenPolicy(abc.ABC):
    """Token in, token out: a dialogue's ids only ever grow, and sampled ones are never redone."""

    def __init__(self, chat: Chat, max_length: int, vision: PatchConfig | None = None) -> None:
        self.chat, self.max_length, self.vision = chat, max_length, vision

    @abc.abstractmethod
    async def sample(self, dialogue: Dialogue, sampling: Sampling) -> tuple[list[int], list[float]]:
        """Ids to follow the dialogue's, up to a stop token or `max_tokens`, and their logprobs."""

    async def reply(self, dialogue: Dialogue, sampling: Sampling) -> Reply:
        if dialogue.encoded < len(dialogue.messages):
            items = self._new_items(dialogue)
            prompt = self._new_prompt(dialogue, [item.tokens for item in items])
            patches = dialogue.patches + sum(item.patches for item in items)
            is_full = len(dialogue.ids) + len(prompt) >= self.max_length
            if is_full or patches > (sampling.max_patches or patches):
                return Reply({"role": "assistant", "content": ""}, "length", 0)
            if items:
                pad = self.chat.tokenizer.control_ids[PAD]
                dialogue.media += placed(items, prompt, pad, len(dialogue.ids))
            dialogue.extend(prompt)
            dialogue.encoded, dialogue.reply_start = len(dialogue.messages), len(dialogue.ids)
        room = min(sampling.max_tokens, self.max_length - len(dialogue.ids))
        limit = min(room, sampling.pause_after or room)
        ids, logprobs = await self.sample(dialogue, sampling._replace(max_tokens=limit))
        dialogue.extend(ids, logprobs)
        start = dialogue.reply_start
        message = self.chat.parse(dialogue.ids[max(start - 2, 0) : start], dialogue.ids[start:])
        if ids[-1] in self.chat.stop_ids:
            return Reply(message, "stop", len(ids))
        return Reply(message, "paused" if len(ids) < room else "length", len(ids))

    def _new_items(self, dialogue: Dialogue) -> list[Item]:
        if not (images := images_of(dialogue.messages[dialogue.encoded :])):
            return []
        if self.vision is None:
            raise UserError("An episode shows an image, which needs a tower. Set model.vision.")
        return [item_of(image, self.vision) for image in images]

    def _new_prompt(self, dialogue: Dialogue, sizes: Sequence[int]) -> list[int]:
        new = dialogue.messages[dialogue.encoded :]
        settings: dict[str, Any] = {"thinking": dialogue.thinking, "image_tokens": sizes or None}
        if dialogue.tools and not self.chat.parses_calls:
            raise UserError(
                "Tool calls are read only in Kimi's format, and this model has its own template. "
                "Train it on Kimi's (add +chat to its tokenizer), or serve it as an endpoint."
            )
        if dialogue.ids:
            return self.chat.after_reply(new[0], new[1:], **settings)
        return self.chat.encode(new, dialogue.tools, prompt=True, **settings)


Script = Callable[[Dialogue], Message | str | Awaitable[Message | str]]


class ScriptedPolicy(TokenPolicy):
    """Says what a function of the dialogue gives, in the ids that a model would sample for it.

    The function is asked again after a pause, and must then give the same.
    """

    def __init__(
        self,
        script: Script,
        chat: Chat | None = None,
        max_length: int = 2**20,
        vision: PatchConfig | None = None,
    ) -> None:
        chat = chat or Chat(load_tokenizer("bytes+chat"))
        super().__init__(chat, max_length, vision or PatchConfig())
        self._script = script

    async def sample(self, dialogue: Dialogue, sampling: Sampling) -> tuple[list[int], list[float]]:
        said = self._script(dialogue)
        said = await said if inspect.isawaitable(said) else said
        message = {"content": said} if isinstance(said, str) else said
        whole = self.chat.reply({"role": "assistant", **message}, thinking=dialogue.thinking)
        ids = whole[len(dialogue.ids) - dialogue.reply_start :][: sampling.max_tokens]
        return ids, [0.0] * len(ids)
