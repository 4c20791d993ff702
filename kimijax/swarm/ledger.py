"""An episode's latency and cost, and PARL's reward for its subagents (Kimi K2.5, section 3)."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from kimijax.data.chat import Message
from kimijax.rl.advantages import Outcomes, Rewards, Shaping
from kimijax.rollouts import Episode


def own_steps(episode: Episode) -> int:
    """Count its replies, with a truncated one. A subagent that never replied still took one."""
    steps = episode.turns + (episode.tokens > episode.state.get("tokens", 0))
    return max(steps, episode.parent_turn is not None)


def waits(episode: Episode) -> dict[int, int]:
    """Map each step that started subagents, counted from 1, to the steps of the slowest."""
    longest: dict[int, int] = {}
    for child in episode.children:
        step = child.parent_turn or 0
        longest[step] = max(longest.get(step, 0), critical_steps(child))
    return longest


def critical_steps(episode: Episode) -> int:
    """Return the length of the critical path (Kimi K2.5, section 3).

        critical steps = sum over t of (1 + max_i s_ti)

    Here s_ti counts the steps of subagent i among those that the orchestrator's step t started.
    """
    return own_steps(episode) + sum(waits(episode).values())


def has_answer(subagent: Episode) -> bool:
    return bool(subagent.answer.strip())


def history(episode: Episode) -> list[Message]:
    """Return all its messages, with those that were discarded from its context."""
    discarded = [m for context in episode.earlier for m in context.messages[episode.given : -1]]
    return [*episode.messages[: episode.given], *discarded, *episode.messages[episode.given :]]


@dataclasses.dataclass(frozen=True)
class Ledger:
    """The first two fields measure latency, and the others measure the cost of all agents."""

    critical_steps: int
    seconds: float
    total_steps: int
    tokens: int  # those that were sampled
    tool_calls: int
    subagents: int
    failed_subagents: int  # those that returned no answer
    failed_steps: int  # the steps that those took
    failed_calls: int
    repeated_calls: int  # with the tool and arguments of another call, by any agent

    @classmethod
    def of(cls, episode: Episode) -> Self:
        agents = list(_with_descendants(episode))
        failed = [subagent for subagent in agents[1:] if not has_answer(subagent)]
        messages = [message for agent in agents for message in history(agent)]
        calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        distinct = {(call["name"], _canonical(call["arguments"])) for call in calls}
        results = (str(message["content"]) for message in messages if message["role"] == "tool")
        return cls(
            critical_steps=critical_steps(episode),
            seconds=episode.state.get("seconds", 0.0),
            total_steps=sum(map(own_steps, agents)),
            tokens=sum(agent.tokens for agent in agents),
            tool_calls=len(calls),
            subagents=len(agents) - 1,
            failed_subagents=len(failed),
            failed_steps=sum(map(own_steps, failed)),
            failed_calls=sum(result.startswith("Error: ") for result in results),
            repeated_calls=len(calls) - len(distinct),
        )


def _with_descendants(episode: Episode) -> Iterator[Episode]:
    yield episode
    for child in episode.children:
        yield from _with_descendants(child)


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


class Parl(Shaping):
    """PARL adds two auxiliary rewards to the outcome r_perf, and anneals both to 0:

        r = r_perf + lambda_1 r_parallel + lambda_2 r_finish

    The report gives neither their formulas nor their schedule, so these are ours:

        r_parallel = min(subagents started / enough, 1)     lambda_1 = parallel * anneal
        r_finish   = subagents that answered / started      lambda_2 = finish * anneal
        anneal     = max(1 - progress / until, 0), or 1 if `until` is None
    """

    kind: str = "parl"
    parallel: NonNegativeFloat = 0.5
    finish: NonNegativeFloat = 0.5
    enough: PositiveInt = 4
    until: float | None = Field(1.0, gt=0, le=1)

    def apply(self, rewards: Rewards, group: Outcomes) -> Rewards:
        started = np.array([len(episode.children) for episode in group.episodes])
        finished = np.array([sum(map(has_answer, episode.children)) for episode in group.episodes])
        bonus = self.parallel * np.minimum(started / self.enough, 1)
        bonus += self.finish * finished / np.maximum(started, 1)
        return rewards + bonus * (max(1 - group.progress / self.until, 0) if self.until else 1)
