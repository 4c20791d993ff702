"""The ASGI application: routes, limits, errors, and clients that go away."""

import asyncio
import contextlib
import functools
import json
import logging
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from kimijax.config.base import Raw
from kimijax.errors import UserError
from kimijax.rollouts.concurrency import together
from kimijax.rollouts.policies.tokens import Batcher
from kimijax.serve.gateway import Gateway
from kimijax.serve.middleware import COMPLETIONS, HELD_BYTES, Metered, claim
from kimijax.serve.prompts import Prompter
from kimijax.serve.protocol import (
    BODY_BYTES,
    ChatBody,
    FinishBody,
    RefusalError,
    SamplingBody,
    TextBody,
)
from kimijax.serve.responses import Choice

logger = logging.getLogger(__name__)

B = TypeVar("B", bound=SamplingBody)

_EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def make_app(
    name: str,
    batcher: Batcher,
    prompter: Prompter,
    *,
    key: str | None = None,
    max_bytes: int = BODY_BYTES.most,
    gateway: Gateway | None = None,
) -> ASGIApp:
    answer = functools.partial(_Answer, name, batcher)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "kimijax"}
    card["max_model_len"] = prompter.max_length

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if request.path_params["model"] != name:
            raise RefusalError(404, f"This server has one model, {name}.")
        return JSONResponse(card)

    async def admitted(request: Request, kind: type[B]) -> B:
        body = await prompter.aside(kind.parse, await content_of(request, max_bytes))
        claim(request, COMPLETIONS, body.completions)
        return body

    async def text(request: Request) -> Response:
        body = await admitted(request, TextBody)
        return answer(body, await prompter.aside(prompter.text_choices, body))

    async def chat(request: Request) -> Response:
        body = await admitted(request, ChatBody)
        choices = await prompter.aside(prompter.chat_choices, body)
        claim(request, HELD_BYTES, sum(item.pixels.nbytes for _, item in choices[0].request.media))
        return answer(body, choices)

    def recording() -> Gateway:
        if gateway is None:
            raise RefusalError(404, "This server records nothing. Start it with --record DIR.")
        return gateway

    async def recorded_chat(request: Request) -> Response:
        body = await admitted(request, ChatBody)
        turn = await recording().begin(request.path_params["episode"], body)
        return answer(body, [turn.choice], lambda: recording().record(turn))

    async def finish(request: Request) -> Response:
        body = FinishBody.parse(await content_of(request, max_bytes))
        return JSONResponse(recording().finish(request.path_params["episode"], body.reward))

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if gateway:
                gateway.close()

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{model:path}", model),
        Route("/v1/completions", text, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/episodes/{episode}/v1/models", models),
        Route("/episodes/{episode}/v1/chat/completions", recorded_chat, methods=["POST"]),
        Route("/episodes/{episode}/v1/finish", finish, methods=["POST"]),
    ]
    return Metered(application(routes, key, lifespan))


def application(
    routes: Sequence[Route], key: str | None = None, lifespan: Lifespan[Starlette] | None = None
) -> Starlette:
    """With errors in OpenAI's shape."""
    handlers = dict.fromkeys([UserError, HTTPException, ClientDisconnect, Exception], _refuse)
    return Starlette(
        routes=routes,
        middleware=[Middleware(_guarded, key)],
        exception_handlers=handlers,
        lifespan=lifespan,
    )


def _guarded(app: ASGIApp, key: str | None) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = _barred(Request(scope), key) if scope["type"] == "http" else None
        await (_as_response(refusal) if refusal else app)(scope, receive, send)

    return guarded


def _barred(request: Request, key: str | None) -> RefusalError | None:
    """With no key, any web page that the user has open could otherwise reach the loopback."""
    given = request.headers.get("authorization", "").partition(" ")[2]
    if key and not secrets.compare_digest(given.encode("latin-1"), key.encode()):
        return RefusalError(401, "The API key is missing or wrong. Send it as a bearer token.")
    if not key and "origin" in request.headers:
        return RefusalError(403, "A request from a web page needs a server with an API key.")
    return None


async def content_of(request: Request, limit: int, advice: str = BODY_BYTES.advice) -> bytes:
    """A body a little too large is read and dropped, as many clients listen only after sending."""
    stated, content, size = request.headers.get("content-length", ""), bytearray(), 0
    patience = 4 * limit
    too_large = RefusalError(413, f"The request is over the limit of {limit:,} bytes. {advice}")
    if stated.isdecimal() and int(stated) > patience:
        raise too_large
    async for piece in request.stream():
        size += len(piece)
        if size > patience:
            break
        content += piece if size <= limit else b""
    if size > limit:
        raise too_large
    return bytes(content)


def _described(error: Exception) -> tuple[int, Raw]:
    """What is not the client's mistake is told only to the log."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, f"{error.detail}. The base URL must end in /v1"
    elif isinstance(error, UserError | ClientDisconnect):
        status, message = getattr(error, "status", 400), str(error)
    else:
        status, message = 500, "The server failed. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _as_response(error: Exception) -> Response:
    status, body = _described(error)
    return JSONResponse(body, status)


async def _refuse(_: Request, error: Exception) -> Response:
    return _as_response(error)


class _Answer(Response):
    """Samples while it is being sent, and stops as soon as the client has gone.

    A stream's headers wait for its first piece, so that an early error still gets its status.
    """

    def __init__(
        self,
        model: str,
        batcher: Batcher,
        body: SamplingBody,
        choices: Sequence[Choice],
        done: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self._batcher, self._body, self._choices, self._done = batcher, body, choices, done
        prefix, whole, chunk = choices[0].names
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": chunk if body.stream else whole,
            "created": int(time.time()),
            "model": model,
        }
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        work = asyncio.create_task(self._work(lambda response: response(scope, receive, send)))
        gone = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            gone.cancel()
            await asyncio.wait([work, gone])

    async def _work(self, respond: Callable[[Response], Awaitable[None]]) -> None:
        try:
            await together(
                choice.run(self._batcher, functools.partial(self._show, index))
                for index, choice in enumerate(self._choices)
            )
        except Exception as error:
            if not isinstance(error, UserError):
                logger.exception("A request failed")
            if not self._is_streaming:
                return await respond(_as_response(error))
            return await self._event(json.dumps(_described(error)[1]), last=True)
        if not self._body.stream:
            choices = [{"index": i, **choice.whole()} for i, choice in enumerate(self._choices)]
            return await respond(JSONResponse(self._head | {"choices": choices} | self._usage()))
        if self._body.stream_options.include_usage:
            await self._event(json.dumps(self._head | {"choices": []} | self._usage()))
        await self._event("[DONE]", last=True)

    async def _show(self, index: int, piece: Raw) -> None:
        if piece["finish_reason"]:  # before the client hears of it, and asks for the next
            self._done()
        if self._body.stream:
            await self._event(json.dumps(self._head | {"choices": [{"index": index, **piece}]}))

    async def _event(self, data: str, *, last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM}
            await self._send(start)
        body = f"data: {data}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    def _usage(self) -> Raw:
        firsts = self._choices[:: self._body.n]
        read = sum(len(choice.request.prompt) for choice in firsts)
        written = sum(len(choice.tokens) for choice in self._choices)
        counts = {"prompt_tokens": read, "completion_tokens": written}
        cached = {"cached_tokens": sum(choice.cached for choice in firsts)}
        return {"usage": counts | {"total_tokens": read + written, "prompt_tokens_details": cached}}


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
