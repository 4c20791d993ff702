"""A single agent on a search, and the orchestrator that adds subagents (Kimi K2.5, section 3)."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import pydantic
from pydantic import PositiveFloat, PositiveInt, SerializeAsAny

from kimijax.config.base import Config
from kimijax.data.chat import Message
from kimijax.data.chat.messages import Declaration
from kimijax.rollouts import Environment, Episode, Task, ToolError
from kimijax.rollouts.concurrency import time_limit
from kimijax.rollouts.policies.base import Dialogue
from kimijax.swarm.ledger import critical_steps, has_answer
from kimijax.swarm.players import Player, check_player, playing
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


_NO_RESULT = {
    "done": "it said nothing",
    "turns": "it ran out of steps",
    "length": "it ran too long",
}


class Subagents(Config):
    model: Player | None  # with None, the orchestrator's own policy, which in RL is not frozen
    steps: PositiveInt = 100  # the most that one subagent may take
    seconds: PositiveFloat = 600
    count: PositiveInt = 100  # the most that an episode may start
    concurrency: PositiveInt = 8  # the most that one step may start


class Swarm(Agent):
    """A subagent has the search's tools and a context of its own, and only its answer comes back.

    A task that would have to queue is refused, so a step waits only for its slowest subagent.
    """

    kind: str = "swarm"
    subagents: Subagents
    timeout: PositiveFloat | None = 900

    @pydantic.model_validator(mode="after")
    def _check_timeout(self) -> Self:
        if self.timeout and self.timeout <= self.subagents.seconds:
            raise ValueError("a step waits for its subagents. Raise timeout above their seconds.")
        return self

    def alone(self, **changes: Any) -> Agent:
        """Return a single agent with the same tools, context, calls in a step and budget."""
        shared = {name: getattr(self, name) for name in Agent.model_fields.keys() - {"kind"}}
        return Agent(**shared | {"max_turns": self.critical_steps} | changes)

    def prepare(self) -> None:
        super().prepare()
        check_player(self.subagents.model)

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [*super().tools(), self.create_subagent, self.assign_task]

    async def create_subagent(self, name: str, system_prompt: str, episode: Episode) -> str:
        """Define a subagent under a new name. It can be given any number of tasks."""
        agents = episode.state.setdefault("agents", {})
        if name in agents:
            raise ToolError("that name is taken.")
        agents[name] = system_prompt
        return "Created."

    async def assign_task(self, agent: str, prompt: str, episode: Episode) -> str:
        """Run a subagent, which sees only this prompt, and get its answer.

        The tasks of one step run at the same time, and cost you the steps of the slowest.
        """
        limits, system = self.subagents, episode.state.get("agents", {}).get(agent)
        steps = min(limits.steps, episode.state["steps_left"] - 1)
        if system is None:
            raise ToolError("no subagent has that name. Create it first.")
        if steps < 1 or self._seconds_left(episode) <= 0:
            raise ToolError("too little is left of the budget.")
        if len(episode.children) >= limits.count:
            raise ToolError(f"an episode takes {limits.count} tasks.")
        in_this_step = sum(child.parent_turn == episode.turns for child in episode.children)
        if in_this_step >= limits.concurrency:
            raise ToolError(f"a step takes {limits.concurrency} tasks.")
        task = {"agent": agent, "system": system, "prompt": prompt, "critical_steps": steps}
        child = await self._run(episode, task | {"shared": episode.task.get("shared")})
        if not has_answer(child):
            raise ToolError(f"the subagent failed: {child.error or _NO_RESULT[child.status]}.")
        return child.answer

    async def _run(self, episode: Episode, task: Task) -> Episode:
        """Await nothing before `spawn`, so that the step's next call finds this child counted."""
        model, place = self.subagents.model, len(episode.children)
        seconds = min(self.subagents.seconds, max(self._seconds_left(episode), 0))
        async with playing(model) if model else contextlib.nullcontext() as policy:
            try:
                async with time_limit(seconds, "it"):
                    await episode.spawn(self._subagent, task, policy=policy)
            except TimeoutError as error:
                episode.children[place].status, episode.children[place].error = "error", str(error)
        return episode.children[place]

    def _counts(self, call: dict[str, Any]) -> bool:
        return call["function"]["name"] != "create_subagent"

    @cached_property
    def _subagent(self) -> Agent:
        steps = self.subagents.steps
        own = {"system": None, "seconds": None, "code": None, "judges": (), "discard": False}
        return self.alone(critical_steps=steps, max_turns=steps, **own)
