"""A policy behind any OpenAI-compatible endpoint. It shows no ids, so it cannot be trained."""

import os
import re
from typing import Any, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat

from kimijax.config.base import Config
from kimijax.data.chat.images import Part, given_in, image_part
from kimijax.data.chat.messages import Message, checked_messages
from kimijax.data.media.decode import content_of, mime_type, pixels_of
from kimijax.data.media.records import named_media
from kimijax.errors import UserError, require
from kimijax.rollouts.policies.base import Dialogue, Reply, Sampling


class Endpoint(Config):
    """
    Attributes:
        url: up to the version, as in https://api.moonshot.ai/v1.
        key_variable: the name of the environment variable that holds the key, if one is needed.
        extra_body: the provider's own fields, such as its switch for thinking.
    """

    url: str = Field(pattern="^https?://")
    model: str
    key_variable: str | None = None
    retries: NonNegativeInt = 4
    timeout: PositiveFloat = 600
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    def key(self) -> str | None:
        key = os.environ.get(self.key_variable or "", "").strip()
        if self.key_variable and not key:
            # The setting is not repeated here, in case it is the key itself.
            raise UserError(
                f"key_variable, for {self.url}, names no environment variable that is set. "
                "Export the key, and give the variable's name."
            )
        return key or None


def _sendable(message: Message) -> Message:
    """An endpoint cannot open our files, so it gets their images. A URL is left to it."""

    def sendable(part: Part) -> Part:
        if part["type"] == "text":
            return part
        if isinstance(given := given_in(part), str) and re.match("data:|https?://", given):
            return part if isinstance(part.get("image_url"), dict) else image_part(given)
        image = named_media("image", given, "An image for the endpoint")
        is_usual = mime_type(image) in ("image/jpeg", "image/png")
        return image_part(content_of(image) if is_usual else pixels_of(image))

    content = message["content"]
    return (
        message | {"content": [*map(sendable, content)]} if isinstance(content, list) else message
    )


class EndpointPolicy:
    """Use it with `async with`, which closes its connections."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._openai = require("openai", extra="rl", purpose="An endpoint")
        self._endpoint, self._key = endpoint, endpoint.key()
        self._client = self._openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key=self._key or "none",  # or the client would send OPENAI_API_KEY to any host
            max_retries=endpoint.retries,
            timeout=endpoint.timeout,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def reply(self, dialogue: Dialogue, sampling: Sampling) -> Reply:
        response = await self._ask(
            messages=list(map(_sendable, dialogue.messages)),
            max_completion_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            **{"tools": list(dialogue.tools)} if dialogue.tools else {},
        )
        try:
            said, finish = response.choices[0].message.to_dict(), response.choices[0].finish_reason
            reasoning = said.get("reasoning_content") or said.get("reasoning")
            said |= {"role": "assistant", "reasoning_content": reasoning}
            (message,) = checked_messages([said])
        except (AttributeError, LookupError, TypeError, UserError) as error:
            raise RuntimeError(f"{self._endpoint.url} gave no usable reply ({error})") from None
        tokens = getattr(response.usage, "completion_tokens", None) or 0
        return Reply(message, "length" if finish == "length" else "stop", tokens)

    async def _ask(self, **body: Any) -> Any:
        """What would fail for every episode is the user's to mend. The rest costs just one."""
        endpoint = self._endpoint
        try:
            return await self._client.chat.completions.create(
                model=endpoint.model, extra_body=endpoint.extra_body, **body
            )
        except self._openai.APIError as error:
            cause = str(error).replace(self._key, "***") if self._key else str(error)
            if getattr(error, "status_code", None) in (401, 403, 404):
                advice = "Check the endpoint's url, model and key_variable."
                raise UserError(f"{endpoint.url}: {cause}. {advice}") from None
            raise RuntimeError(f"{endpoint.url}: {cause}") from None
