"""The orchestrator is an agent that creates subagents and assigns tasks (Kimi K2.5, section 3)."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import pydantic
from pydantic import PositiveFloat, PositiveInt

from kimijax.config.base import Config
from kimijax.rollouts import Episode, Task, ToolError
from kimijax.rollouts.concurrency import time_limit
from kimijax.swarm.agent import Agent
from kimijax.swarm.ledger import has_answer
from kimijax.swarm.players import Player, check_player, playing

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
