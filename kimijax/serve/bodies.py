"""What clients send. Fields that would change nothing here, such as `user`, are passed over."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, PositiveInt, StrictInt

from kimijax.errors import UserError

MOST_CHOICES = 128

_NOT_BUILT = (
    "best_of",
    "echo",
    "frequency_penalty",
    "functions",
    "logit_bias",
    "presence_penalty",
    "suffix",
    "top_logprobs",
)


class RefusalError(UserError):
    """Any other `UserError` is answered with 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, raw: Any) -> Any:
        return {k: v for k, v in raw.items() if v is not None} if isinstance(raw, dict) else raw

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            raise UserError(f"{place}: {first['msg']}.") from None


class _Schema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Body):
    include_usage: bool = False


class _Switch(Body):
    type: Literal["enabled", "disabled"]


class _TemplateOptions(Body):
    thinking: bool | None = None
    enable_thinking: bool | None = None


class _Name(Body):
    name: str


class _Named(Body):
    function: _Name


def _listed(raw: Any) -> Any:
    return [raw] if isinstance(raw, str) else raw


def _prompts(raw: Any) -> Any:
    return [raw] if isinstance(raw, list) and raw and isinstance(raw[0], int) else _listed(raw)


_Stop = Annotated[str, Field(max_length=256)]


class SamplingBody(Body):
    max_tokens: PositiveInt | None = None
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Annotated[list[_Stop], pydantic.BeforeValidator(_listed)] = Field([], max_length=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format = _Format(type="text")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_built(cls, raw: Any) -> Any:
        for name in _NOT_BUILT:
            if isinstance(raw, dict) and raw.get(name) and (name, raw[name]) != ("best_of", 1):
                raise UserError(f"{name}: this server does not have it. Leave it out.")
        return raw

    @property
    def json_schema(self) -> dict[str, Any] | None:
        if self.response_format.type != "json_schema":
            return {"type": "object"} if self.response_format.type == "json_object" else None
        if self.response_format.json_schema is None:
            raise UserError('response_format: add "json_schema": {"schema": ...}.')
        return self.response_format.json_schema.definition

    def settings(self, choice: int) -> dict[str, Any]:
        """Those of the engine's request."""
        return {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k if self.top_k > 0 else None,
            "seed": None if self.seed is None else (self.seed + choice) % 2**64,
        }


class TextBody(SamplingBody):
    prompt: Annotated[list[str | list[StrictInt]], pydantic.BeforeValidator(_prompts)] = Field(
        min_length=1
    )
    max_tokens: PositiveInt | None = 16
    logprobs: int | None = Field(None, ge=0)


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

    def thinks(self, default: bool) -> bool:
        """By Moonshot's switch, or else vLLM's, or else OpenAI's."""
        switches = (
            self.thinking.type == "enabled" if self.thinking else None,
            self.chat_template_kwargs.thinking,
            self.chat_template_kwargs.enable_thinking,
            self.reasoning_effort != "none" if self.reasoning_effort else None,
        )
        return next((switch for switch in switches if switch is not None), default)


class FinishBody(Body):
    reward: float
