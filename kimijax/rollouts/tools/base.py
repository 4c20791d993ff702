"""Python functions as tools: declared from their signatures, and called with checked arguments."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

import pydantic
import pydantic_core

from kimijax.data.chat.messages import Declaration
from kimijax.errors import UserError
from kimijax.rollouts.concurrency import in_thread

_EPISODE = "episode"
_PARTS = ("text", "image", "image_url")


class ToolError(Exception):
    """The model made a mistake. It reads the message as the tool's result, and continues."""


class Tool:
    """A tool is a function, declared to the model by its name, docstring and annotations.

    A parameter called `episode` is left out of that, and receives the episode. A function that is
    not async runs on a thread. It returns text, a list of content parts, or a value for JSON.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function, self.name = function, name or function.__name__
        parameters = dict(inspect.signature(function).parameters)
        self._takes_episode = parameters.pop(_EPISODE, None) is not None
        self._names = list(parameters)
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            # Aliases let a parameter be called `schema` or `copy`, as a model's methods are.
            fields: dict[str, Any] = {
                f"field_{name}": (hints.get(name, Any), ... if p.default is p.empty else p.default)
                for name, p in parameters.items()
            }
            config = pydantic.ConfigDict(
                extra="forbid", alias_generator=lambda field: field.removeprefix("field_")
            )
            self._arguments = pydantic.create_model(self.name, __config__=config, **fields)
            schema = self._arguments.model_json_schema()
        except (NameError, pydantic.PydanticUserError) as error:
            raise UserError(
                f"tool {self.name}: {str(error).splitlines()[0]} "
                "Annotate its parameters with types that JSON can hold."
            ) from error
        del schema["title"], schema["additionalProperties"]
        about = {"name": self.name, "description": inspect.getdoc(function) or ""}
        self.declaration: Declaration = {
            "type": "function",
            "function": about | {"parameters": schema},
        }

    async def __call__(self, arguments: str, episode: Any = None) -> str | list[dict[str, Any]]:
        """Call the function with arguments as the model wrote them, and return the content."""
        try:
            checked = self._arguments.model_validate_json(arguments.strip() or "{}")
        except pydantic.ValidationError as error:
            faults = (": ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors())
            raise ToolError("; ".join(faults)) from None
        values = {name: getattr(checked, f"field_{name}") for name in self._names}
        values |= {_EPISODE: episode} if self._takes_episode else {}
        if inspect.iscoroutinefunction(self.function):
            result = await self.function(**values)
        else:
            result = await in_thread(functools.partial(self.function, **values))
        if isinstance(result, str) or _are_parts(result):
            return result
        return pydantic_core.to_json(result).decode()


def _are_parts(result: Any) -> bool:
    def is_part(item: Any) -> bool:
        return isinstance(item, dict) and item.get("type") in _PARTS and item["type"] in item

    return isinstance(result, list) and bool(result) and all(map(is_part, result))
