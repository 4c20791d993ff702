"""What an episode took: how long one had to wait for it, and how much work was done."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Self

from kimijax.data.chat import Message
from kimijax.rollouts import Episode


def own_steps(episode: Episode) -> int:
    """Its replies, with one that was cut short. A subagent that never replied still took one."""
    steps = episode.turns + (episode.tokens > episode.state.get("tokens", 0))
    return max(steps, episode.parent_turn is not None)


def waits(episode: Episode) -> dict[int, int]:
    """For each step that started subagents, counted from 1: the steps of the slowest."""
    longest: dict[int, int] = {}
    for child in episode.children:
        step = child.parent_turn or 0
        longest[step] = max(longest.get(step, 0), critical_steps(child))
    return longest


def critical_steps(episode: Episode) -> int:
    """Kimi K2.5, section 3: the sum over stages of the orchestrator's step and the longest wait."""
    return own_steps(episode) + sum(waits(episode).values())


def delivered(subagent: Episode) -> bool:
    return bool(subagent.answer.strip())


def history(episode: Episode) -> list[Message]:
    """All its messages, with those that were discarded from its context."""
    discarded = [m for context in episode.earlier for m in context.messages[episode.given : -1]]
    return [*episode.messages[: episode.given], *discarded, *episode.messages[episode.given :]]


@dataclasses.dataclass(frozen=True)
class Ledger:
    """The first two measure latency, and the rest cost, over all agents.

    Attributes:
        tokens: those that were sampled.
        failed_subagents, failed_steps: subagents that returned no result, and their steps.
        repeated_calls: with the tool and arguments of another call, by any agent.
    """

    critical_steps: int
    seconds: float
    total_steps: int
    tokens: int
    tool_calls: int
    subagents: int
    failed_subagents: int
    failed_steps: int
    failed_calls: int
    repeated_calls: int

    @classmethod
    def of(cls, episode: Episode) -> Self:
        everyone = list(_family(episode))
        failed = [subagent for subagent in everyone[1:] if not delivered(subagent)]
        messages = [message for agent in everyone for message in history(agent)]
        calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        distinct = {(call["name"], _canonical(call["arguments"])) for call in calls}
        results = (str(message["content"]) for message in messages if message["role"] == "tool")
        return cls(
            critical_steps=critical_steps(episode),
            seconds=episode.state.get("seconds", 0.0),
            total_steps=sum(map(own_steps, everyone)),
            tokens=sum(agent.tokens for agent in everyone),
            tool_calls=len(calls),
            subagents=len(everyone) - 1,
            failed_subagents=len(failed),
            failed_steps=sum(map(own_steps, failed)),
            failed_calls=sum(result.startswith("Error: ") for result in results),
            repeated_calls=len(calls) - len(distinct),
        )


def _family(episode: Episode) -> Iterator[Episode]:
    yield episode
    for child in episode.children:
        yield from _family(child)


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
