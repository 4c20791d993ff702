"""RL on an agent that speaks only OpenAI's API. Its requests are the episode's observations."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from typing import Self

from pydantic import PositiveFloat, model_validator

from kimijax.data.chat import Message
from kimijax.rollouts import Dialogue, Environment, Episode, Task
from kimijax.rollouts.concurrency import on_a_thread
from kimijax.serve.gateway import goes_on_from
from kimijax.serve.relay import Call, Line, Relay

_relay = Relay()
_sessions: dict[Episode, "_Session"] = {}


class OutsideAgent(Environment):
    """Give a subclass a `kind`, `tasks` and `agent`.

    Attributes:
        timeout: seconds that the agent may take before its next request, or its end.
    """

    timeout: PositiveFloat | None = 600

    @model_validator(mode="after")
    def _check_own_tools(self) -> Self:
        if self.code or self.image_tools:
            raise ValueError("an outside agent brings its own tools. Remove code and image_tools.")
        return self

    def agent(self, task: Task, base_url: str) -> float | Awaitable[float]:
        """Play a task with the model at `base_url`, and give the reward. It has its own thread."""
        raise NotImplementedError(f"{type(self).__name__} needs agent(self, task, base_url)")

    async def reset(self, episode: Episode) -> Sequence[Message]:
        session = _sessions[episode] = _Session(self, episode.task)
        if (asked := await session.next_request()) is None:
            raise RuntimeError("the agent ended without a request to its base_url")
        episode.dialogue = Dialogue([], asked.tools, asked.thinking)
        return asked.messages

    async def step(self, episode: Episode, reply: Message) -> Sequence[Message]:
        if (session := _sessions.get(episode)) is None:
            raise RuntimeError("its agent was paused in an earlier process, and is gone")
        old = episode.dialogue
        session.answer(reply, old)
        if (asked := await session.next_request()) is None:
            episode.reward += session.reward.result()
            return ()
        if goes_on_from(old, asked):
            return asked.messages[len(old.messages) :]
        episode.earlier.append(old)
        episode.dialogue = Dialogue([], asked.tools, asked.thinking)
        episode.given = len(asked.messages)
        return asked.messages

    async def close(self, episode: Episode) -> None:
        """An agent that is cut short gets an error for its request, and time to tidy up."""
        if session := _sessions.pop(episode, None):
            session.line.closed.set_result(None)
            try:
                if not episode.failed and not session.reward.done():
                    await on_a_thread(session.reward.exception)
            finally:
                _relay.close(session.line)


class _Session:
    """An agent under way."""

    def __init__(self, environment: OutsideAgent, task: Task) -> None:
        self.line = Line(environment)
        self.reward: Future[float] = Future()
        self._call: Call | None = None
        given = environment, copy.deepcopy(task), _relay.open(self.line)
        threading.Thread(target=self._run, args=given, daemon=True).start()

    async def next_request(self) -> Dialogue | None:
        """None once the agent has returned. What it raised is raised here."""
        self._call = await on_a_thread(self.line.calls.get)
        if self._call is None:
            self.reward.result()
        return self._call.asked if self._call else None

    def answer(self, reply: Message, dialogue: Dialogue) -> None:
        assert self._call is not None
        read = dialogue.reply_start
        self._call.reply.set_result((reply, read, len(dialogue.ids) - read))

    def _run(self, environment: OutsideAgent, task: Task, base_url: str) -> None:
        async def awaited(result: Awaitable[float]) -> float:
            return await result

        try:
            result = environment.agent(task, base_url)
            reward = asyncio.run(awaited(result)) if inspect.isawaitable(result) else result
            if reward is None:
                raise TypeError("the agent returned None. Return its reward")
            self.reward.set_result(float(reward))
        except Exception as error:
            self.reward.set_exception(error)
        except BaseException as error:  # such as sys.exit, which must not end the training
            self.reward.set_exception(RuntimeError(repr(error)))
        finally:
            self.line.calls.put(None)
