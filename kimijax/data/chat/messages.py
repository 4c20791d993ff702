"""Messages and tool declarations as OpenAI's API writes them, checked and in one plain form."""

import json
from collections.abc import Mapping
from typing import Any

from kimijax.errors import Limit, UserError, suggest

Message = dict[str, Any]
"""A message has a `role` and `content`, and perhaps a name, reasoning, tool calls or a call id."""

Declaration = dict[str, Any]
"""A tool is declared as `{"type": "function", "function": {"name", "parameters", ...}}`."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
IMAGE_TYPES = ("image", "image_url")

MESSAGES = Limit("Messages in a conversation", 4096, "Split it, or leave out its oldest turns.")
PARTS = Limit("Parts, or tool calls, in a message", 4096, "Join them, or split the message.")
TOOLS = Limit("Tools in a conversation", 1024, "Declare only those that it needs.")
NESTING = Limit("Levels of nesting in a schema, a task or a call's arguments", 64, "Flatten it.")


def check_nesting(value: Any, place: str) -> None:
    level = [value]
    for _ in range(NESTING.most + 1):
        inner = (
            each.values() if isinstance(each, Mapping) else each
            for each in level
            if isinstance(each, Mapping | list | tuple)
        )
        if not (level := [item for items in inner for item in items]):
            return
    raise NESTING.refusal(place)


def checked_messages(raw: Any) -> list[Message]:
    """Return checked copies without null fields. Content is one string unless it has images."""
    messages = _items(raw, "messages", MESSAGES)
    if not messages:
        raise UserError('messages: is empty. Add one, such as {"role": "user", "content": "Hi"}.')
    return [_message(message, place) for place, message in messages]


def checked_tools(raw: Any) -> list[Declaration]:
    """Return checked declarations. One may also be given as the function alone."""
    tools = []
    for place, tool in _items(raw, "tools", TOOLS):
        check_nesting(tool, place)
        function = _function(tool, place)
        _text(function, "description", place)
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise UserError(f"{place}.parameters: must be a JSON Schema object.")
        tools.append({"type": "function", "function": dict(function)})
    return tools


def _message(raw: Mapping[str, Any], place: str) -> Message:
    role = _text(raw, "role", place)
    if role not in _ROLES:
        raise UserError(f"{place}.role: {role[:40]!r} is not a role. {suggest(role[:40], _ROLES)}")
    message: Message = {"role": role, "content": _content(raw.get("content"), f"{place}.content")}
    for key in ("name", "reasoning_content", "tool_call_id"):
        if text := _text(raw, key, place):
            message[key] = text
    if calls := _items(raw.get("tool_calls"), f"{place}.tool_calls"):
        message["tool_calls"] = [_call(call, where) for where, call in calls]
    if role != "assistant" and (stray := message.keys() & {"reasoning_content", "tool_calls"}):
        raise UserError(f"{place}.{min(stray)}: only the assistant has this. Remove it.")
    if role == "assistant" and isinstance(message["content"], list):
        raise UserError(f"{place}.content: the assistant writes only text. Remove the image.")
    if raw.get("weight") not in (None, 0, 1):
        raise UserError(f"{place}.weight: must be 1 to train on the message, or 0 not to.")
    return message | ({"weight": 0} if raw.get("weight") == 0 else {})


def _content(raw: Any, place: str) -> str | list[dict[str, Any]]:
    if isinstance(raw, str):
        return raw
    if not isinstance(raw, list | tuple | None):
        raise UserError(f"{place}: must be text or a list of parts, not {type(raw).__name__}.")
    parts = []
    for where, part in _items(raw, place):
        if (kind := _text(part, "type", where)[:40]) == "text":
            parts.append({"type": "text", "text": _text(part, "text", where)})
        elif kind in IMAGE_TYPES:
            check_nesting(part, where)
            parts.append(dict(part))
        else:
            raise UserError(f"{where}.type: {kind!r} is not known. Give text, image or image_url.")
    has_images = any(part["type"] != "text" for part in parts)
    return parts if has_images else "".join(part["text"] for part in parts)


def _call(raw: Mapping[str, Any], place: str) -> dict[str, Any]:
    function = _function(raw, place)
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        check_nesting(arguments, place)
        arguments = json.dumps(arguments or {}, ensure_ascii=False, default=str)
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": raw["id"], **call} if _text(raw, "id", place) else call


def _function(raw: Mapping[str, Any], place: str) -> Mapping[str, Any]:
    function = raw.get("function") or raw
    if not isinstance(function, Mapping) or not _text(function, "name", place):
        raise UserError(f'{place}: names no function. Write {{"function": {{"name": ...}}}}.')
    return function


def _text(raw: Mapping[str, Any], key: str, place: str) -> str:
    if not isinstance(value := raw.get(key), str | None):
        raise UserError(f"{place}.{key}: must be text, not {type(value).__name__}. Quote it.")
    return value or ""


def _items(raw: Any, place: str, limit: Limit = PARTS) -> list[tuple[str, Mapping[str, Any]]]:
    """Return the objects of a list, each after its place for errors. Null is an empty list."""
    if not isinstance(raw, list | tuple | None):
        raise UserError(f"{place}: must be a list, not {type(raw).__name__}.")
    limit.check(len(raw or ()), place)
    items = [(f"{place}.{index}", item) for index, item in enumerate(raw or ())]
    for where, item in items:
        if not isinstance(item, Mapping):
            raise UserError(f"{where}: must be an object, not {type(item).__name__}.")
    return items
