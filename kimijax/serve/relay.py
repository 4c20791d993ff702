"""A loopback gateway that samples nothing itself: it hands each request to an episode."""

import asyncio
import dataclasses
import json
import queue
import secrets
import threading
import time
import uuid
from concurrent.futures import Future
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kimijax.config.base import Raw
from kimijax.data.chat import Message
from kimijax.data.chat.images import given_in, image_parts
from kimijax.data.chat.messages import checked_messages, checked_tools
from kimijax.errors import Limit, UserError
from kimijax.rollouts import Dialogue, Environment
from kimijax.serve.app import application, content_of
from kimijax.serve.prompts import image_bytes
from kimijax.serve.protocol import ChatBody, RefusalError
from kimijax.serve.server import bound, server_of

AGENT_BYTES = Limit("Bytes in a request of an agent in training", 2**26, "Send less.")
_OVER = "The episode has reached one of its limits, or has ended."


@dataclasses.dataclass(frozen=True)
class Call:
    """A request that waits for its reply, and for the tokens that were read and written."""

    asked: Dialogue
    reply: "Future[tuple[Message, int, int]]" = dataclasses.field(default_factory=Future)


class Line:
    """One agent's way in. `calls` has its requests in order, and None once it has ended.

    Once `closed` is set, those that have no reply are refused.
    """

    def __init__(self, environment: Environment) -> None:
        self.environment, self.secret = environment, secrets.token_urlsafe(16)
        self.calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self.closed: Future[None] = Future()


class Relay:
    """It listens while any line is open, on a thread, so that paused episodes keep theirs."""

    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}
        self._lock = threading.Lock()

    def open(self, line: Line) -> str:
        """Gives its base URL, which other users of the machine cannot guess."""
        with self._lock:
            if not self._lines:
                self._listen()
            self._lines[line.secret] = line
            return f"http://127.0.0.1:{self._port}/{line.secret}/v1"

    def close(self, line: Line) -> None:
        with self._lock:
            del self._lines[line.secret]
            if not self._lines:
                self._server.should_exit = True

    def _listen(self) -> None:
        door = bound("127.0.0.1", 0)
        door.listen()
        route = Route("/{secret}/v1/chat/completions", self._chat, methods=["POST"])
        self._port, self._server = door.getsockname()[1], server_of(application([route]))
        threading.Thread(target=self._server.run, args=([door],), daemon=True).start()

    async def _chat(self, request: Request) -> Response:
        if (line := self._lines.get(request.path_params["secret"])) is None:
            raise RefusalError(410, _OVER)
        body = ChatBody.parse(await content_of(request, AGENT_BYTES.most, AGENT_BYTES.advice))
        line.calls.put(call := Call(_asked(body, line.environment)))
        ends: list[Future[Any]] = [call.reply, line.closed]
        await asyncio.wait(
            list(map(asyncio.wrap_future, ends)), return_when=asyncio.FIRST_COMPLETED
        )
        if not call.reply.done():
            raise RefusalError(410, _OVER)
        return _response(body, *call.reply.result())


def _asked(body: ChatBody, environment: Environment) -> Dialogue:
    _check_free(body)
    messages = checked_messages(body.messages)
    for place, part in image_parts(messages):
        image_bytes(given_in(part), place)  # The policy would open a file's path.
        if not environment.max_patches:
            raise UserError(
                f"{place}: rows have no room for images. Set the environment's max_patches."
            )
    tools = [] if body.tool_choice == "none" else checked_tools(body.tools)
    return Dialogue(messages, tools, body.thinks(environment.thinking))


def _check_free(body: ChatBody) -> None:
    """The trainer's log-probabilities are those of one reply, sampled freely to its end."""
    asked = {
        "n": body.n > 1,
        "stop": body.stop,
        "logprobs": body.logprobs,
        "response_format": body.json_schema is not None,
        "tool_choice": body.tool_choice not in ("auto", "none"),
        "parallel_tool_calls": not body.parallel_tool_calls,
    }
    for name in filter(asked.get, asked):
        raise UserError(f"{name}: a policy in training samples one free reply. Leave it out.")


def _response(body: ChatBody, message: Message, read: int, written: int) -> Response:
    """A stream has the whole reply in its first chunk."""
    head: Raw = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": "policy",
    }
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    calls = message.get("tool_calls")
    choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    if calls:
        message = message | {"content": message["content"] or None}
    if not body.stream:
        choices = [choice | {"message": message}]
        return JSONResponse(
            head | {"object": "chat.completion", "choices": choices, "usage": usage}
        )
    numbered = (
        {"tool_calls": [{"index": i, **call} for i, call in enumerate(calls)]} if calls else {}
    )
    chunks: list[Raw] = [
        {"choices": [{"index": 0, "finish_reason": None, "delta": message | numbered}]},
        {"choices": [choice | {"delta": {}}]},
    ]
    chunks += [{"choices": [], "usage": usage}] * body.stream_options.include_usage
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    return Response(text, media_type="text/event-stream")
