"""One agent on a search, within a budget of steps, a bounded context and a time limit."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from pydantic import PositiveFloat, PositiveInt, SerializeAsAny

from kimijax.data.chat import Message
from kimijax.data.chat.messages import Declaration
from kimijax.rollouts import Environment, Episode, Task
from kimijax.rollouts.policies.base import Dialogue
from kimijax.swarm.ledger import critical_steps
from kimijax.swarm.search import Search

LAST_STEP = "\n[Answer now.]"


class Agent(Environment):
    """At any of its limits an agent is told to answer, and has one more reply in which to do so."""

    kind: str = "agent"
    search: SerializeAsAny[Search]
    critical_steps: PositiveInt = 100  # the budget, with the answer; a task may hold its own
    calls: PositiveInt = 8  # the most tool calls in one step
    context: PositiveInt = 100_000  # in characters, so that it is the same for every policy
    seconds: PositiveFloat | None = None
    discard: bool = False  # discard-all: a full context keeps only the task and the latest step
    terse: bool = False  # only the tools' names and no rules, for a model that has learnt them
    max_turns: PositiveInt = 100
    max_tokens: PositiveInt = 2**20

    def tasks(self) -> Iterable[Task]:
        return self.search.tasks()

    def contents(self) -> Any:
        return self.search.contents()

    def prepare(self) -> None:
        self.search.tools()  # which reads any documents

    def tools(self) -> Sequence[Callable[..., Any]]:
        return self.search.tools()

    @cached_property
    def declarations(self) -> list[Declaration]:
        return [] if self.terse else [tool.declaration for tool in self.toolbox.values()]

    async def reset(self, episode: Episode) -> Sequence[Message]:
        task = episode.task
        episode.state["began"] = time.time()
        system = "\n\n".join(filter(None, [self.system, task.get("system"), self._rules(episode)]))
        return [{"role": "system", "content": system}, {"role": "user", "content": task["prompt"]}]

    async def step(self, episode: Episode, reply: Message) -> Sequence[Message]:
        state, calls = episode.state, reply.get("tool_calls", ())
        state["tokens"] = episode.tokens  # Any beyond these are of a reply that was truncated.
        state["steps_left"] = self._steps_left(episode)
        if not calls:
            return ()
        if state.get("warned") or state["steps_left"] < 1:
            episode.status = "turns"
            return [_refusal(call, "no steps are left") for call in calls]
        results = await self._results(episode, calls)
        is_full = _characters([*episode.messages, *results]) > self.context
        if is_full and self.discard:
            _discard(episode)
        is_late = min(self._steps_left(episode), self.max_turns - episode.turns) <= 1
        if is_late or self._seconds_left(episode) <= 0 or (is_full and not self.discard):
            state["warned"], content = True, results[-1]["content"]
            warning = (
                LAST_STEP if isinstance(content, str) else [{"type": "text", "text": LAST_STEP}]
            )
            results[-1]["content"] = content + warning
        return results

    async def score(self, episode: Episode) -> float:
        truth = episode.task.get("answer")
        is_scored = truth is not None and episode.status == "done"
        return self.search.score(episode.answer, truth) if is_scored else 0.0

    async def close(self, episode: Episode) -> None:
        episode.state["seconds"] = time.time() - episode.state.setdefault("began", time.time())

    def _rules(self, episode: Episode) -> str:
        if self.terse:
            return f"Tools: {', '.join(self.toolbox)}." + " Keep notes." * self.discard
        rules = [
            self.search.instructions,
            f"You have {min(self._steps_left(episode), self.max_turns)} steps, the answer "
            f"included, and can make {self.calls} tool calls in each.",
        ]
        if self.discard:
            rules.append(
                "When your context is full, all but the task and your latest step is discarded. "
                "So write all that you have found beside the calls of every step."
            )
        if episode.task.get("answer") is not None:
            rules.append("Answer with one item on each line, and nothing else.")
        return " ".join(rules)

    async def _results(self, episode: Episode, calls: Sequence[dict[str, Any]]) -> list[Message]:
        counted = [index for index, call in enumerate(calls) if self._counts(call)]
        refused = set(counted[self.calls :])
        taken = [call for index, call in enumerate(calls) if index not in refused]
        results = iter(await super().step(episode, {"tool_calls": taken}))
        too_many = f"a step takes {self.calls} calls"
        return [
            _refusal(call, too_many) if index in refused else next(results)
            for index, call in enumerate(calls)
        ]

    def _counts(self, call: dict[str, Any]) -> bool:
        """Return whether a call counts towards the limit of a step."""
        return True

    def _steps_left(self, episode: Episode) -> int:
        return episode.task.get("critical_steps", self.critical_steps) - critical_steps(episode)

    def _seconds_left(self, episode: Episode) -> float:
        return episode.state["began"] + (self.seconds or math.inf) - time.time()


def _refusal(call: dict[str, Any], reason: str) -> Message:
    return {"role": "tool", "tool_call_id": call.get("id"), "content": f"Error: {reason}."}


def _characters(messages: Sequence[Message]) -> int:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    texts = (
        message.get(key, "") for message in messages for key in ("content", "reasoning_content")
    )
    return sum(map(len, texts)) + sum(len(call["function"]["arguments"]) for call in calls)


def _discard(episode: Episode) -> None:
    old, given = episode.dialogue, episode.given
    if old.messages[given:-1]:
        episode.earlier.append(old)
        kept = [*old.messages[:given], old.messages[-1]]
        episode.dialogue = Dialogue(kept, old.tools, old.thinking)
