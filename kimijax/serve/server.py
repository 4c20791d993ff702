"""A saved model behind a socket."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from jax.sharding import Mesh
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from kimijax.decode import Engine, Request
from kimijax.errors import UserError
from kimijax.export.generation import end_tokens
from kimijax.export.load import SavedModel
from kimijax.rollouts.policies.tokens import Batcher
from kimijax.serve.app import make_app
from kimijax.serve.gateway import Gateway
from kimijax.serve.middleware import SECONDS
from kimijax.serve.prompts import Prompter
from kimijax.serve.protocol import BODY_BYTES
from kimijax.storage.files import exclusive

_LENGTH = 4096
_GRACE_SECONDS = 5


def serve(
    saved: SavedModel,
    ready: Callable[[str], object],
    *,
    host: str,
    port: int,
    key: str | None,
    max_length: int | None,
    slots: int,
    max_bytes: int | None,
    thinking: bool,
    record: Path | None,
    mesh: Mesh | None,
) -> None:
    """Until it is interrupted. `ready` gets the base URL once requests are taken."""
    if (tokenizer := saved.tokenizer()) is None:
        raise UserError(f"{saved.name} has no tokenizer. Give kimijax.decode.Engine token ids.")
    length = max_length or min(_LENGTH, saved.origin.max_positions if saved.origin else _LENGTH)
    prompter = Prompter(
        tokenizer,
        vocabulary=saved.config.vocabulary,
        max_length=length,
        vision=saved.config.vision,
        ends=end_tokens(saved),
        thinking=thinking,
    )
    # The port and the folder come first, since the weights can take minutes.
    with bound(host, port) as door, exclusive(record) if record else contextlib.nullcontext():
        address, port = door.getsockname()[:2]
        if not key and not ipaddress.ip_address(address).is_loopback:
            raise UserError(
                f"--host {host} lets other machines in, so it needs a key. Set KIMIJAX_API_KEY, "
                "and give it to your clients."
            )
        engine = Engine(saved.for_decoding(mesh), max_length=length, slots=slots)
        engine.generate([Request([tokenizer.eos_id] * min(2, length - 1), max_tokens=1)])
        gateway = Gateway(record, prompter) if record else None
        app = make_app(
            saved.name,
            Batcher(engine),
            prompter,
            key=key,
            max_bytes=max_bytes or BODY_BYTES.most,
            gateway=gateway,
        )
        door.listen()
        ready(f"http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        with contextlib.suppress(KeyboardInterrupt):
            server_of(app).run([door])


class _Connection(H11Protocol):
    """uvicorn would wait for the end of a request's headers for ever."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _await_request(self) -> None:
        def end() -> None:
            if self.cycle is answered:
                self.transport.abort()

        if answered := self.cycle:
            self._deadline.cancel()
        self._deadline: asyncio.TimerHandle = self.loop.call_later(SECONDS.most, end)


def server_of(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        http=_Connection,
        ws="none",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return uvicorn.Server(config)


def bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client that waits for the server is refused and not held."""
    door = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        door.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        door.bind((host, port))
    except OSError as error:
        door.close()
        raise UserError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None
    return door
