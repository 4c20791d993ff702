"""The contract between a task and the rollout manager."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal

from pydantic import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from kimijax.config.base import Component
from kimijax.data.chat import Message
from kimijax.data.chat.messages import Declaration
from kimijax.errors import Limit, UserError, suggest
from kimijax.rollouts.concurrency import together
from kimijax.rollouts.episode import Episode, Task
from kimijax.rollouts.judge import Judge
from kimijax.rollouts.tools import images
from kimijax.rollouts.tools.base import Tool, ToolError
from kimijax.rollouts.tools.code import CodeTool

TASKS = Limit("Tasks in an environment", 2**21, "Give a sample of them.")


class Environment(Component):
    """Settings and rules, shared by all episodes. What one episode changes is in its `state`.

    Attributes:
        system: a message that the default `reset` puts first.
        max_turns, max_tokens: the most replies, and sampled tokens, of one episode.
        max_patches: the most of all its images together. By default, as many as have room.
        timeout: seconds for each call of `reset`, `step` with its tools, `score` and `close`.
        share: of the groups in RL, relative to the other environments'. At 0, it is only evaluated.
        image_tools: gives the model tools that work on the images that it has been shown.
        code: gives the model a tool that runs Python, with the user's own rights.
    """

    system: str | None = None
    thinking: bool = True
    max_turns: PositiveInt = 16
    max_tokens: PositiveInt = 1024
    max_patches: PositiveInt | None = None
    timeout: PositiveFloat | None = 60
    judges: tuple[SerializeAsAny[Judge], ...] = ()
    share: NonNegativeFloat = 1.0
    image_tools: tuple[Literal["crop", "count"], ...] = ()
    code: CodeTool | None = None

    @model_serializer(mode="wrap")
    def _without_absent_parts(self, dump: SerializerFunctionWrapHandler) -> Any:
        """Runs are named by a hash of their settings, and stored ones may have no such keys."""
        return {k: v for k, v in dump(self).items() if v or k not in ("max_patches", "image_tools")}

    def tasks(self) -> Iterable[Task]:
        """The problems to train and evaluate on, the same every time."""
        return ()

    def contents(self) -> Any:
        """As JSON, whatever decides its rewards besides its settings, its tasks and its code.

        Such as a checksum of the files that its tools read. A run is another if this changes.
        """
        return None

    def prepare(self) -> None:
        """Called before a run's first step, so that whatever is missing shows before any work."""

    def tools(self) -> Sequence[Callable[..., Any]]:
        """Functions, methods or `Tool`s."""
        return ()

    async def reset(self, episode: Episode) -> Sequence[Message]:
        """The first messages. By default, the task's `messages`, or its `prompt` as the user's."""
        task = episode.task
        if not (task.get("messages") or task.get("prompt")):
            raise UserError(f'environment {self.kind}: give each task a "prompt" or "messages".')
        prompt = task.get("messages") or task["prompt"]
        system = [{"role": "system", "content": self.system}] if self.system else []
        given = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        return system + given

    async def step(self, episode: Episode, reply: Message) -> Sequence[Message]:
        """What the model sees next. Nothing ends the episode. By default, its calls' results."""
        return await together(self._result(episode, call) for call in reply.get("tool_calls", ()))

    async def score(self, episode: Episode) -> float:
        """What is added to the reward of an episode that has ended, before the judges' scores."""
        return 0.0

    async def close(self, episode: Episode) -> None:
        """Free whatever an episode holds. It is called however the episode ends."""

    @cached_property
    def toolbox(self) -> dict[str, Tool]:
        visual = [getattr(images, name) for name in self.image_tools]
        functions = [*self.tools(), *visual, *([self.code.python] if self.code else [])]
        tools = [f if isinstance(f, Tool) else Tool(f) for f in functions]
        if len(named := {tool.name: tool for tool in tools}) < len(tools):
            raise UserError(f"environment {self.kind}: two tools share a name. Rename one.")
        return named

    @cached_property
    def declarations(self) -> list[Declaration]:
        return [tool.declaration for tool in self.toolbox.values()]

    async def _result(self, episode: Episode, call: dict[str, Any]) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            if name not in self.toolbox:
                advice = suggest(name, self.toolbox) if self.toolbox else "There are none."
                raise ToolError(f"there is no tool {name!r}. {advice}")
            content = await self.toolbox[name](arguments, episode)
        except ToolError as error:
            content = f"Error: {error}"
        except Exception as error:
            error.add_note(f"in the tool {name}")
            raise
        return {"role": "tool", "tool_call_id": call.get("id"), "content": content}
