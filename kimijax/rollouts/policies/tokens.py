"""A policy that batches all its callers into one decoding engine."""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from kimijax.data.chat import Chat
from kimijax.errors import UserError
from kimijax.rollouts.policies.base import Dialogue, Sampling, TokenPolicy

if TYPE_CHECKING:
    from kimijax.decode import Completion, Engine, Request

Moved = Callable[["Completion"], object]


@dataclasses.dataclass(eq=False, slots=True)
class _Ticket:
    request: "Request"
    ended: "asyncio.Future[Completion]"
    moved: Moved | None
    completion: "Completion | None" = None


class Batcher:
    """The engine steps on a thread while there are requests, so tools and timeouts go on meanwhile.

    Between requests it is left alone, and may be given new weights.
    """

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._arrived: list[_Ticket] = []
        self._abandoned: list[_Ticket] = []
        self._open: dict[Completion, _Ticket] = {}
        self._pump: asyncio.Task[None] | None = None

    async def complete(self, request: "Request", moved: Moved | None = None) -> "Completion":
        """If this is cancelled, it ends only once the engine has let go of the request.

        `moved` is called on the event loop after each step that changes the completion.
        """
        ticket = _Ticket(request, asyncio.get_running_loop().create_future(), moved)
        self._arrived.append(ticket)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
            self._pump.add_done_callback(self._fail_the_rest)
        try:
            return await asyncio.shield(ticket.ended)
        except asyncio.CancelledError:
            if not ticket.ended.done():
                self._abandoned.append(ticket)
                await asyncio.wait([ticket.ended])
            raise

    async def _run(self) -> None:
        while self._exchange():
            step = asyncio.get_running_loop().run_in_executor(None, self.engine.step)
            try:
                moved = await asyncio.shield(step)
            except asyncio.CancelledError:
                await asyncio.wait([step])
                raise
            for completion in moved:
                self._tell(self._open[completion], completion)

    def _tell(self, ticket: _Ticket, completion: "Completion") -> None:
        try:
            if ticket.moved:
                ticket.moved(completion)
        except Exception as error:  # One caller's fault ends its own request and no other.
            self.engine.cancel(completion)
            self._open.pop(completion).ended.set_exception(error)
        else:
            if completion.finish:
                self._open.pop(completion).ended.set_result(completion)

    def _exchange(self) -> bool:
        """Requests join and leave only between steps. Gives whether any are left."""
        for ticket in self._arrived:
            try:
                ticket.completion = self.engine.submit(ticket.request)
                self._open[ticket.completion] = ticket
            except UserError as error:
                ticket.ended.set_exception(error)
        for ticket in self._abandoned:
            if ticket.completion is not None and ticket.completion in self._open:
                del self._open[ticket.completion]
                self.engine.cancel(ticket.completion)
                ticket.ended.set_result(ticket.completion)
        self._arrived, self._abandoned = [], []
        return bool(self._open)

    def _fail_the_rest(self, pump: "asyncio.Task[None]") -> None:
        if not pump.cancelled() and pump.exception() is None:
            return
        for completion in self._open:
            self.engine.cancel(completion)
        for ticket in (*self._open.values(), *self._arrived):
            if pump.cancelled():
                ticket.ended.cancel()
            elif not ticket.ended.done():
                ticket.ended.set_exception(pump.exception() or RuntimeError())
        self._arrived, self._abandoned, self._open = [], [], {}


class EnginePolicy(TokenPolicy):
    def __init__(self, engine: "Engine", chat: Chat) -> None:
        super().__init__(chat, engine.max_length, engine.vision)
        self.engine, self.batcher = engine, Batcher(engine)

    async def sample(self, dialogue: Dialogue, sampling: Sampling) -> tuple[list[int], list[float]]:
        from kimijax.decode import Request

        request = Request(
            dialogue.ids,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            stop=self.chat.stop_ids,
            seed=sampling.seed,
            media=tuple(dialogue.media),
        )
        completion = await self.batcher.complete(request)
        if completion.finish == "error":
            raise RuntimeError(completion.error)
        return completion.tokens, completion.logprobs
