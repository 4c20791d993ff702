"""Episodes and their groups. Between two runs of the manager they are nothing but data."""

import dataclasses
import hashlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal, Self

from kimijax.data.chat import Message
from kimijax.rollouts.policies.base import Dialogue, Policy

if TYPE_CHECKING:
    from kimijax.rollouts.environment import Environment

Task = dict[str, Any]
"""One problem, as JSON. The episodes of a group share it, and must not change it."""

Status = Literal["running", "done", "length", "turns", "error", "cancelled"]


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@dataclasses.dataclass(eq=False, slots=True)
class Episode:
    """
    Attributes:
        state: whatever the environment and its tools keep about this episode, as JSON.
        status: "length" and "turns" name the limit that cut it short, and `error` explains "error".
        given: how many of the messages came from `reset`.
        turns, tokens: the replies that the policy has finished, and the tokens that it has sampled.
        earlier: contexts that the environment has discarded, oldest first. They are trained on too.
        children: the episodes that this one spawned, each after its `parent_turn` replies.
    """

    environment: "Environment" = dataclasses.field(repr=False)
    task: Task
    seed: int = 0
    temperature: float = 1.0
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    dialogue: Dialogue = dataclasses.field(default_factory=Dialogue, repr=False)
    status: Status = "running"
    error: str | None = None
    reward: float = 0.0
    given: int = 0
    turns: int = 0
    tokens: int = 0
    children: list["Episode"] = dataclasses.field(default_factory=list, repr=False)
    parent_turn: int | None = None
    runner: Callable[["Episode", Policy | str | None], Awaitable[None]] | None = dataclasses.field(
        default=None, repr=False
    )
    earlier: list[Dialogue] = dataclasses.field(default_factory=list, repr=False)

    @property
    def messages(self) -> list[Message]:
        return self.dialogue.messages

    @property
    def answer(self) -> str:
        """The last reply's text, or nothing if the episode did not come to its own end."""
        replies = (m["content"] for m in reversed(self.messages) if m["role"] == "assistant")
        return next(replies, "") if self.status == "done" else ""

    @property
    def failed(self) -> bool:
        """Through no fault of the policy's, so that its reward says nothing."""
        return self.status in ("error", "cancelled")

    async def spawn(
        self, environment: "Environment", task: Task, *, policy: Policy | str | None = None
    ) -> "Episode":
        """Run another episode to its end, with another policy if one is given or named.

        If it fails, that is in its status. Its tokens are its own, and no part of this dialogue.
        """
        if self.runner is None:
            raise RuntimeError("An episode can spawn another only while a manager is running it.")
        seed = derived_seed(self.seed, "child", len(self.children))
        child = Episode(environment, task, seed, self.temperature, parent_turn=self.turns)
        self.children.append(child)
        await self.runner(child, policy)
        return child


@dataclasses.dataclass(eq=False, slots=True)
class Group:
    """Episodes of one task. Once all have ended, they are judged together, and it is `finished`."""

    episodes: list[Episode]
    finished: bool = False

    @classmethod
    def of(
        cls,
        environment: "Environment",
        task: Task,
        size: int = 1,
        *,
        seed: int = 0,
        temperature: float = 1.0,
    ) -> Self:
        seeds = (derived_seed(seed, index) for index in range(size))
        return cls([Episode(environment, task, each, temperature) for each in seeds])
