"""What all clients together may ask of a server, and how long it waits for one of them."""

import asyncio
import collections

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kimijax.errors import Limit
from kimijax.serve.protocol import RefusalError

_LATER = "Try again when some have been answered."
COMPLETIONS = Limit("Completions that a server has running or waiting", 4096, _LATER)
HELD_BYTES = Limit("Bytes of requests and their images that a server holds", 2**28, _LATER)
SECONDS = Limit(
    "Seconds for a client to send its request, or to take a piece of the answer",
    60,
    "Send less, or use a faster connection.",
)


def claim(request: Request, limit: Limit, amount: int) -> None:
    """Counts against the limit until the request has been answered, or else refuses it."""
    request.scope["claim"](limit, amount)


class Metered:
    """Middleware that keeps the claims, and ends the requests of clients that stall."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._claimed: collections.Counter[Limit] = collections.Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        own: collections.Counter[Limit] = collections.Counter()
        deadline: float | None = asyncio.get_running_loop().time() + SECONDS.most

        async def timely_receive() -> Message:
            nonlocal deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise RefusalError(408, str(SECONDS.refusal("The request"))) from None
            deadline = deadline if message.get("more_body") else None
            take(HELD_BYTES, len(message.get("body", b"")))
            return message

        async def timely_send(message: Message) -> None:
            try:
                async with asyncio.timeout(SECONDS.most):
                    await send(message)
            except TimeoutError:
                raise asyncio.CancelledError from None  # as if the client had gone

        def take(limit: Limit, amount: int) -> None:
            # A request on its own is bounded by --max-bytes, which may be higher.
            is_alone = self._claimed[limit] == own[limit]
            if amount and self._claimed[limit] + amount > limit.most and not is_alone:
                raise RefusalError(429, str(limit.refusal("The server is full")))
            self._claimed[limit] += amount
            own[limit] += amount

        try:
            await self._app({**scope, "claim": take}, timely_receive, timely_send)
        finally:
            self._claimed -= own
