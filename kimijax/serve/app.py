"""The routes of OpenAI's API, and those of the recording gateway."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator
from typing import TypeVar

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from kimijax.decode import Engine
from kimijax.decode.async_engine import AsyncEngine
from kimijax.serve import middleware
from kimijax.serve.gateway import Gateway
from kimijax.serve.prompts import RequestBuilder
from kimijax.serve.protocol import BODY_BYTES, ChatBody, FinishBody, HttpError, TextBody
from kimijax.serve.responses import CompletionResponse

B = TypeVar("B", TextBody, ChatBody)


def make_app(
    name: str,
    engine: Engine,
    builder: RequestBuilder,
    *,
    key: str | None = None,
    max_bytes: int = BODY_BYTES.most,
    gateway: Gateway | None = None,
) -> ASGIApp:
    answer = functools.partial(CompletionResponse, name, AsyncEngine(engine))
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "kimijax"}
    card["max_model_len"] = builder.max_length

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if request.path_params["model"] != name:
            raise HttpError(404, f"This server has one model, {name}.")
        return JSONResponse(card)

    async def admitted(request: Request, kind: type[B]) -> B:
        body = await builder.in_pool(kind.parse, await middleware.read_body(request, max_bytes))
        middleware.reserve(request, middleware.COMPLETIONS, body.completions)
        return body

    async def text(request: Request) -> Response:
        body = await admitted(request, TextBody)
        return answer(body, await builder.in_pool(builder.text_choices, body))

    async def chat(request: Request) -> Response:
        body = await admitted(request, ChatBody)
        choices = await builder.in_pool(builder.chat_choices, body)
        pixels = sum(item.pixels.nbytes for _, item in choices[0].request.media)
        middleware.reserve(request, middleware.HELD_BYTES, pixels)
        return answer(body, choices)

    def recording() -> Gateway:
        if gateway is None:
            raise HttpError(404, "This server records nothing. Start it with --record DIR.")
        return gateway

    async def recorded_chat(request: Request) -> Response:
        body = await admitted(request, ChatBody)
        turn = await recording().begin(request.path_params["episode"], body)
        return answer(body, [turn.choice], lambda: recording().record(turn))

    async def finish(request: Request) -> Response:
        body = FinishBody.parse(await middleware.read_body(request, max_bytes))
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
    return middleware.limit_load(middleware.application(routes, key, lifespan))
