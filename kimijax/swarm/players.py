"""Who plays a role: a checkpoint on an engine of its own, or an endpoint."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Mapping
from functools import cached_property
from typing import Annotated, Any, cast

import pydantic
from pydantic import Field, PositiveInt

from kimijax.config.base import Config
from kimijax.data.chat import Chat
from kimijax.errors import UserError
from kimijax.rollouts import (
    Dialogue,
    Endpoint,
    EndpointPolicy,
    EnginePolicy,
    Policy,
    Reply,
    Sampling,
)

_loaded: "weakref.WeakValueDictionary[str, EnginePolicy]" = weakref.WeakValueDictionary()


class Checkpoint(Config):
    """Its weights are read once, and never change. Roles with the same settings share an engine."""

    path: str = Field(min_length=1)
    max_length: int = Field(4096, ge=2)
    slots: PositiveInt = 16

    @cached_property
    def policy(self) -> EnginePolicy:
        from kimijax.decode import Engine
        from kimijax.export import open_model

        if (policy := _loaded.get(self.model_dump_json())) is None:
            saved = open_model(self.path)
            if (tokenizer := saved.tokenizer()) is None:
                raise UserError(f"{self.path} has no tokenizer. Give a model that can chat.")
            chat, model = Chat(tokenizer), saved.for_decoding()
            engine = Engine(model, max_length=self.max_length, slots=self.slots)
            policy = _loaded[self.model_dump_json()] = EnginePolicy(engine, chat)
        return policy


def _player(raw: Any) -> Any:
    if isinstance(raw, str):
        raw = {"url" if raw.startswith(("http://", "https://")) else "path": raw}
    if not isinstance(raw, Mapping):
        return raw
    return (Endpoint if "url" in raw else Checkpoint).model_validate(raw)


Player = Annotated[Checkpoint | Endpoint, pydantic.BeforeValidator(_player)]


class _Hosted(EndpointPolicy):
    """What is left of an episode's tokens is far more than an endpoint takes for one reply."""

    async def reply(self, dialogue: Dialogue, sampling: Sampling) -> Reply:
        return await super().reply(dialogue, sampling._replace(max_tokens=cast(int, None)))


@contextlib.asynccontextmanager
async def playing(player: Player) -> AsyncIterator[Policy]:
    if isinstance(player, Checkpoint):
        yield player.policy
    else:
        async with _Hosted(player) as policy:
            yield policy


def make_ready(player: Player | None) -> None:
    """So that a wrong path or a missing key shows before any work is done."""
    if player is not None:
        _ = player.policy if isinstance(player, Checkpoint) else player.key()


def warm_up(player: Player | None) -> None:
    """Compile a checkpoint's programs now, or whoever plays first would pay for them in seconds."""
    if isinstance(player, Checkpoint):
        from kimijax.decode import Request

        # They end one by one, which takes the engine through every size of batch.
        requests = [Request([0, 0], max_tokens=count + 1) for count in range(player.slots)]
        player.policy.engine.generate(requests)
