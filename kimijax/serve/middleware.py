"""The HTTP layer under the routes: authentication, limits on load and time, and errors."""

import asyncio
import collections
import secrets
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Lifespan, Message, Receive, Scope, Send

from kimijax.config.base import Raw
from kimijax.errors import Limit, UserError
from kimijax.serve.protocol import BODY_BYTES, HttpError

_LATER = "Try again when some have been answered."
COMPLETIONS = Limit("Completions that a server has running or waiting", 4096, _LATER)
HELD_BYTES = Limit("Bytes of requests and their images that a server holds", 2**28, _LATER)
SECONDS = Limit(
    "Seconds for a client to send its request, or to take a piece of the answer",
    60,
    "Send less, or use a faster connection.",
)


def application(
    routes: Sequence[Route], key: str | None = None, lifespan: Lifespan[Starlette] | None = None
) -> Starlette:
    """Return an application that checks the API key, and gives errors in OpenAI's shape."""
    errors = UserError, HTTPException, ClientDisconnect, Exception
    return Starlette(
        routes=routes,
        middleware=[Middleware(_authenticated, key)],
        exception_handlers=dict.fromkeys(errors, _handle_error),
        lifespan=lifespan,
    )


def _authenticated(app: ASGIApp, key: str | None) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = _check_access(Request(scope), key) if scope["type"] == "http" else None
        await (error_response(refusal) if refusal else app)(scope, receive, send)

    return guarded


def _check_access(request: Request, key: str | None) -> HttpError | None:
    """With no key, refuse browsers, or any page that the user has open could reach the server."""
    given = request.headers.get("authorization", "").partition(" ")[2]
    if key and not secrets.compare_digest(given.encode("latin-1"), key.encode()):
        return HttpError(401, "The API key is missing or wrong. Send it as a bearer token.")
    if not key and "origin" in request.headers:
        return HttpError(403, "A request from a web page needs a server with an API key.")
    return None


async def read_body(request: Request, limit: int, advice: str = BODY_BYTES.advice) -> bytes:
    """Drain a body that is a little too large, since many clients listen only after sending."""
    stated, content, size = request.headers.get("content-length", ""), bytearray(), 0
    drain_limit = 4 * limit
    too_large = HttpError(413, f"The request is over the limit of {limit:,} bytes. {advice}")
    if stated.isdecimal() and int(stated) > drain_limit:
        raise too_large
    async for piece in request.stream():
        size += len(piece)
        if size > drain_limit:
            break
        content += piece if size <= limit else b""
    if size > limit:
        raise too_large
    return bytes(content)


def describe_error(error: Exception) -> tuple[int, Raw]:
    """Return a status and a body. The cause of a server error goes only to the log."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, f"{error.detail}. The base URL must end in /v1"
    elif isinstance(error, UserError | ClientDisconnect):
        status, message = getattr(error, "status", 400), str(error)
    else:
        status, message = 500, "The server failed. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    return JSONResponse(body, status)


async def _handle_error(_: Request, error: Exception) -> Response:
    return error_response(error)


def reserve(request: Request, limit: Limit, amount: int) -> None:
    """Count an amount against a limit until the request has been answered, or else refuse it."""
    request.scope["reserve"](limit, amount)


def limit_load(app: ASGIApp) -> ASGIApp:
    """Add up the reservations, and end the requests of clients that stall."""
    reserved: collections.Counter[Limit] = collections.Counter()

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        own: collections.Counter[Limit] = collections.Counter()
        deadline: float | None = asyncio.get_running_loop().time() + SECONDS.most

        async def timely_receive() -> Message:
            nonlocal deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HttpError(408, str(SECONDS.refusal("The request"))) from None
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
            is_alone = reserved[limit] == own[limit]
            if amount and reserved[limit] + amount > limit.most and not is_alone:
                raise HttpError(429, str(limit.refusal("The server is full")))
            reserved[limit] += amount
            own[limit] += amount

        try:
            await app({**scope, "reserve": take}, timely_receive, timely_send)
        finally:
            reserved.subtract(own)

    return limited
