"""Strategies for JSON that is nearly what a reader expects, and so gets past its first check."""

import functools

from hypothesis import strategies as st


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


_ODD = ["", "f", "a.png", "\0", "\ud800", "x" * 300, "data:,", "data:;base64,A", "[1]", "<think>"]
TEXT = st.sampled_from(_ODD) | st.text(max_size=8)
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.just(10**400) | TEXT
JSON = st.just(nested(300)) | st.recursive(
    _SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(TEXT, x, max_size=3), max_leaves=5
)


def or_any(likely):
    return st.integers(0, 7).flatmap(lambda draw: JSON if draw == 7 else likely)


def record(required=(), **optional):
    fields = {name: or_any(each) for name, each in optional.items()}
    return or_any(st.fixed_dictionaries({n: fields.pop(n) for n in required}, optional=fields))


def some(item):
    return or_any(st.lists(item, min_size=1, max_size=3))


_KEYWORDS = ["type", "properties", "items", "enum", "anyOf", "required", "$ref", "$defs", "const"]
SCHEMAS = st.recursive(
    JSON | st.sampled_from(["object", "array", "string", "#"]),
    lambda x: st.dictionaries(st.sampled_from(_KEYWORDS), x | st.lists(x, max_size=2), max_size=3),
    max_leaves=4,
)
_FUNCTION = record(
    ["name"], name=st.just("f"), description=TEXT, parameters=SCHEMAS, arguments=JSON
)
TOOLS = some(record(["function"], id=TEXT, function=_FUNCTION))
FILES = TEXT | record(url=TEXT, path=TEXT, bytes=TEXT)
_KINDS = st.sampled_from(["text", "image", "image_url"])
PARTS = some(record(["type"], type=_KINDS, text=TEXT, image_url=FILES, image=FILES))
_ASKING = record(
    ["role", "content"], role=st.sampled_from(["user", "tool"]), content=TEXT | PARTS, name=TEXT
)
_REPLY = record(
    ["role"],
    role=st.just("assistant"),
    content=TEXT,
    reasoning_content=TEXT,
    tool_calls=TOOLS,
    weight=st.integers(0, 1),
)
MESSAGES = or_any(st.tuples(_ASKING, _REPLY).map(list) | st.lists(_ASKING | _REPLY, max_size=3))
