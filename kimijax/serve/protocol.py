"""The request bodies of OpenAI's API. A field is honoured, or has no effect, or is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, PositiveInt, StrictInt

from kimijax.errors import Limit, UserError, suggest

BODY_BYTES = Limit("Bytes in a request, by default", 2**24, "Send less, or raise --max-bytes.")
BODY_VALUES = Limit("Commas and brackets in a request", 2**21, "Send less.")
CHOICES = Limit("Completions that one request asks for", 128, "Send several requests.")
STOPS = Limit("Stop texts of a request", 16, "Give fewer.")
STOP_CHARACTERS = Limit("Characters in a stop text", 256, "Shorten it.")

_OFF = {"best_of": 1, "repetition_penalty": 1, "modalities": ["text"]}


class HttpError(UserError):
    """An error with an HTTP status. Any other `UserError` is answered with 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()  # the API's fields that have no bearing on the answer

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        known = {*cls.ignored, *(field.alias or name for name, field in cls.model_fields.items())}
        for name, value in raw.items():
            if value and name not in known and value != _OFF.get(name):
                advice = f"Leave it out. {suggest(name[:40], known)}"
                raise UserError(f"{name[:40]}: this server does not have it. {advice}")
        return {name: value for name, value in raw.items() if value is not None}

    @classmethod
    def parse(cls, content: bytes) -> Self:
        BODY_VALUES.check(sum(map(content.count, b",[{")), "The request")
        try:
            return cls.model_validate_json(content)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            raise UserError(f"{place}: {first['msg']}.") from None


class _Schema(Body):
    definition: dict[str, Any] = Field(alias="schema")
    ignored = "name", "description", "strict"


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Body):
    include_usage: bool = False
    ignored = ("include_obfuscation",)


class _Switch(Body):
    type: Literal["enabled", "disabled"]


class _TemplateOptions(Body):
    thinking: bool | None = None
    enable_thinking: bool | None = None


class _Name(Body):
    name: str


class _Named(Body):
    function: _Name
    ignored = ("type",)


def _listed(raw: Any) -> Any:
    return [raw] if isinstance(raw, str) else raw


def _prompts(raw: Any) -> Any:
    return [raw] if isinstance(raw, list) and raw and isinstance(raw[0], int) else _listed(raw)


_Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


class SamplingBody(Body):
    max_tokens: PositiveInt | None = None
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = None
    n: int = Field(1, ge=1)
    stop: Annotated[list[str], Field(fail_fast=True), pydantic.BeforeValidator(_listed)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format = _Format(type="text")

    ignored: ClassVar[tuple[str, ...]] = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        CHOICES.check(self.completions, "n")
        STOPS.check(len(self.stop), "stop")
        STOP_CHARACTERS.check(max(map(len, self.stop), default=0), "stop")
        return self

    @property
    def completions(self) -> int:
        return self.n

    @property
    def json_schema(self) -> dict[str, Any] | None:
        if self.response_format.type != "json_schema":
            return {"type": "object"} if self.response_format.type == "json_object" else None
        if self.response_format.json_schema is None:
            raise UserError('response_format: add "json_schema": {"schema": ...}.')
        return self.response_format.json_schema.definition

    def settings(self, choice: int) -> dict[str, Any]:
        """Return the settings of the engine's request for one choice."""
        return {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k if self.top_k > 0 else None,
            "seed": None if self.seed is None else (self.seed + choice) % 2**64,
        }


class TextBody(SamplingBody):
    prompt: Annotated[
        list[str | _Tokens], Field(min_length=1, fail_fast=True), pydantic.BeforeValidator(_prompts)
    ]
    max_tokens: PositiveInt | None = 16
    logprobs: int | None = Field(None, ge=0)

    @pydantic.model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.logprobs:
            raise UserError("logprobs: this server gives no alternatives. Ask for 0 of them.")
        return self

    @property
    def completions(self) -> int:
        return self.n * len(self.prompt)


class ChatBody(SamplingBody):
    """Messages and tools are checked by the chat format."""

    messages: Any
    tools: Any = None
    tool_choice: Literal["auto", "none", "required"] | _Named = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = Field(
        None, validation_alias=pydantic.AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    thinking: _Switch | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    reasoning_effort: str | None = None
    ignored = *SamplingBody.ignored, "max_completion_tokens"  # which is read as `max_tokens`

    def thinks(self, default: bool) -> bool:
        """Follow Moonshot's switch for thinking, or else vLLM's, or else OpenAI's."""
        switches = (
            self.thinking.type == "enabled" if self.thinking else None,
            self.chat_template_kwargs.thinking,
            self.chat_template_kwargs.enable_thinking,
            self.reasoning_effort != "none" if self.reasoning_effort else None,
        )
        return next((switch for switch in switches if switch is not None), default)


class FinishBody(Body):
    reward: float
