"""Kimi's format, against transformers and against the independent `renderers`."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kimijax.data import load_tokenizer
from kimijax.data.chat import Chat
from kimijax.data.chat.messages import checked_messages
from kimijax.data.chat.template import with_kimi_ids
from kimijax.data.tokenizer.kimi import CHAT_TOKENS
from kimijax.errors import UserError

WORDS = ["How big", " is Oslo?", "\n", " ", "路由", "🙂", '"', "\\", "<", "|>", "{{ x }}", "\ufffd"]
SPELLED = [*CHAT_TOKENS, "<|endoftext|>", "<|im_", "end|>", "<", "think>"]
IMAGE = {"type": "image_url", "image_url": {"url": "file.png"}}
NAMES = st.sampled_from(["city", "Zone", "items", "type", "get", "é"])
few = settings(max_examples=40)


def texts(words=WORDS):
    return st.lists(st.sampled_from(words), max_size=4).map("".join)


def schemas(text):
    about = {"description": text, "default": st.none() | st.booleans() | text}
    kinds = st.sampled_from(["string", "integer", "number", "boolean", "null", "array", "object"])

    def typed(keys, **optional):
        return st.fixed_dictionaries(keys, optional=about | optional)

    def objects(inner):
        fields = {
            "type": st.just("object"),
            "properties": st.dictionaries(NAMES, inner, max_size=3),
        }
        others = st.booleans() | inner
        return typed(fields, required=st.lists(NAMES), additionalProperties=others)

    leaves = st.one_of(
        st.sampled_from([True, False, {}, {"$ref": "#/$defs/Place"}]),
        typed({"type": kinds}, minimum=st.just(0), maximum=st.just(1.5), pattern=text),
        typed({"type": st.lists(kinds, min_size=1, max_size=3)}),
        typed({"enum": st.lists(text | st.integers(0, 9) | st.none(), min_size=1, max_size=3)}),
    )
    nested = st.recursive(
        leaves,
        lambda inner: (
            objects(inner)
            | typed({"type": st.just("array"), "items": inner}, minItems=st.just(1))
            | typed({"anyOf": st.lists(inner, min_size=1, max_size=2)})
        ),
        max_leaves=4,
    )
    place = {"type": "object", "description": "A\n\nplace", "properties": {"x": {"type": "number"}}}
    return objects(nested).map(lambda schema: schema | {"$defs": {"Place": place}})


def declarations(text):
    function = st.fixed_dictionaries(
        {"name": NAMES}, optional={"description": text, "parameters": schemas(text)}
    )
    return st.lists(function.map(lambda f: {"type": "function", "function": f}), max_size=2)


def replies(text, arguments=None):
    arguments = text | st.dictionaries(NAMES, text, max_size=2) if arguments is None else arguments
    function = st.fixed_dictionaries({"name": NAMES, "arguments": arguments})
    ids = st.sampled_from(["call_a", "call_b", "functions.city:7"])
    call = st.fixed_dictionaries({"function": function}, optional={"id": ids})
    return st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": text},
        optional={"reasoning_content": text, "tool_calls": st.lists(call, min_size=1, max_size=3)},
    )


def conversations(text):
    part = st.just(IMAGE) | st.fixed_dictionaries({"type": st.just("text"), "text": text})
    other = st.fixed_dictionaries(
        {
            "role": st.sampled_from(["system", "user", "tool", "tool"]),
            "content": text | st.none() | st.lists(part, max_size=3),
        },
        optional={"name": NAMES, "tool_call_id": st.sampled_from(["call_a", "call_b"])},
    )
    return st.tuples(other, st.lists(other | replies(text), max_size=6)).map(
        lambda p: [p[0], *p[1]]
    )


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


LOOKUP = {
    "name": "lookup",
    "description": "Find a city.",
    "parameters": {
        "type": "object",
        "properties": {"year": {"type": "integer"}, "city": {"type": "string"}},
        "required": ["city"],
    },
}
TREE = {"name": "tree", "parameters": {"properties": {"z": {"$ref": "#"}, "a": {"type": "null"}}}}
ROUND = [
    {"role": "user", "content": "How big is Oslo?"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Look it up.",
        "tool_calls": [call("lookup", {"city": "Oslo"}, id="call_x7")],
    },
    {"role": "tool", "tool_call_id": "call_x7", "content": "717,710"},
    {"role": "assistant", "reasoning_content": "Round it.", "content": "About 700,000."},
]


@pytest.fixture(scope="module")
def exported(chats, in_transformers):
    return [in_transformers(chat.tokenizer) for chat in chats]


def test_a_tool_round_is_written_as_moonshot_documents_it(chat):
    assert chat.text(ROUND[:3], [LOOKUP], prompt=True) == (
        "<|im_system|>tool_declare<|im_middle|># Tools\n\n## functions\nnamespace functions {\n"
        "// Find a city.\ntype lookup = (_: {\n  city: string,\n  year?: number\n}) => any;\n}\n"
        "<|im_end|><|im_user|>user<|im_middle|>How big is Oslo?<|im_end|>"
        "<|im_assistant|>assistant<|im_middle|><think>Look it up.</think>"
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.lookup:0"
        '<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|><|tool_calls_section_end|>'
        "<|im_end|><|im_system|>tool<|im_middle|>## Return of functions.lookup:0\n717,710<|im_end|>"
        "<|im_assistant|>assistant<|im_middle|><think>"
    )
    assert chat.text(ROUND[:1], prompt=True, thinking=False).endswith("<think></think>")
    assert "Look it up" not in chat.text(ROUND)


@few
@given(conversations(texts()), declarations(texts()), st.booleans(), st.booleans())
def test_text_and_ids_equal_those_of_transformers(chats, exported, messages, tools, prompt, think):
    options = {"tools": tools, "add_generation_prompt": prompt, "thinking": think}
    for chat, theirs in zip(chats, exported, strict=True):
        text = theirs.apply_chat_template(messages, tokenize=False, **options)
        ids = theirs.apply_chat_template(messages, **options)["input_ids"]
        assert chat.text(messages, tools, prompt=prompt, thinking=think) == text
        assert chat.encode(messages, tools, prompt=prompt, thinking=think) == ids


@pytest.fixture(scope="module")
def independent(exported):
    renderers = pytest.importorskip("renderers")

    def render(which, messages, tools, prompt, thinking):
        config = renderers.KimiK25RendererConfig(thinking=thinking)
        renderer = renderers.create_renderer(exported[which], config)
        # It writes the ids of calls as they are, and so needs them in Kimi's form.
        messages = with_kimi_ids(checked_messages(messages))
        return renderer.render(
            messages, tools=tools, add_generation_prompt=prompt, process_multimodal=False
        )

    return render


@given(conversations(texts()), declarations(texts()), st.booleans(), st.booleans())
@example(ROUND, [TREE, LOOKUP], True, True)
def test_text_and_ids_equal_those_of_renderers(chat, independent, messages, tools, prompt, think):
    ids = independent(0, messages, tools, prompt, think).token_ids
    assert chat.encode(messages, tools, prompt=prompt, thinking=think) == ids
    assert chat.text(messages, tools, prompt=prompt, thinking=think) == chat.tokenizer.decode(ids)


def test_ids_and_mask_of_a_bpe_equal_those_of_renderers(chats, independent):
    theirs = independent(1, ROUND[:2], [LOOKUP], False, True)
    (ours,) = chats[1].examples(ROUND[:2], [LOOKUP])
    assert ours.ids == theirs.token_ids
    # The prompt ends with <think>, which `renderers` counts as sampled.
    opening = ours.ids.index(chats[1].tokenizer.control_ids["<think>"])
    assert ours.mask == [m and index != opening for index, m in enumerate(theirs.sampled_mask)]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.replace("<", "(") if isinstance(value, str) else value


@few
@given(conversations(texts(SPELLED)), declarations(texts(SPELLED)))
def test_text_never_becomes_a_control_token(chat, exported, messages, tools):
    ids = chat.encode(messages, tools, prompt=True)
    harmless = chat.encode(plain(messages), plain(tools), prompt=True)
    assert [max(index, 255) for index in ids] == [max(index, 255) for index in harmless]
    assert chat.tokenizer.decode(ids) == exported[0].apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, tokenize=False
    )


@given(replies(texts(WORDS + SPELLED), texts(WORDS + SPELLED)), st.booleans(), st.integers(1, 5))
def test_parsing_inverts_rendering_whole_or_streamed(chats, reply, thinking, stride):
    (expected,) = with_kimi_ids(checked_messages([reply]))
    thinking = thinking or "reasoning_content" in expected
    for chat in chats:
        prompt = chat.encode(ROUND[:1], prompt=True, thinking=thinking)
        ids = chat.reply(reply, thinking=thinking)
        assert chat.parse(prompt, ids) == expected
        assert streamed(chat.parser(prompt), ids, stride) == expected


def streamed(parser, ids, stride):
    """The message as a client assembles it from the deltas."""
    deltas = [d for at in range(0, len(ids), stride) for d in parser.feed(ids[at : at + stride])]
    message = {"role": "assistant", "content": ""}
    for delta in deltas + parser.feed([], last=True):
        ((key, value),) = delta.items()
        if key != "tool_calls":
            message[key] = message.get(key, "") + value
            continue
        calls, index = message.setdefault(key, []), value[0].pop("index")
        if index == len(calls):
            calls += value
        else:
            calls[index]["function"]["arguments"] += value[0]["function"]["arguments"]
    return message


@given(st.lists(st.integers(256, 280) | st.sampled_from(list("é🙂a:".encode()))), st.booleans())
def test_any_ids_parse_and_stream_alike(chat, ids, thinking):
    prompt = chat.encode(ROUND[:1], prompt=True, thinking=thinking)
    reply = chat.parse(prompt, ids)
    assert streamed(chat.parser(prompt), ids, 1) == reply
    assert chat.after_reply(reply, ROUND[:1], thinking=thinking) == prompt


def written(chat, example):
    return chat.tokenizer.decode(i for i, m in zip(*example, strict=True) if m)


def test_examples_keep_reasoning_and_train_on_replies_alone(chat):
    more = [{"role": "user", "content": "Thanks"}, ROUND[3] | {"reasoning_content": "Be brief."}]
    first, second = chat.examples(ROUND + more, [LOOKUP])
    assert written(chat, first) == (
        "Look it up.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.lookup:0"
        '<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|><|tool_calls_section_end|>'
        "<|im_end|>Round it.</think>About 700,000.<|im_end|>"
    )
    assert written(chat, second) == "Be brief.</think>About 700,000.<|im_end|>"
    prompt = chat.encode(ROUND + more[:1], [LOOKUP], prompt=True)
    assert second.ids[: second.mask.index(True)] == prompt


def test_an_instant_conversation_is_one_example_and_weight_zero_is_skipped(chat):
    roles = ["user", "assistant"] * 3
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    messages[3]["weight"] = 0
    (only,) = chat.examples(messages)
    assert only.ids == chat.encode(messages)
    assert written(chat, only) == "1<|im_end|>5<|im_end|>"


@few
@given(conversations(texts(WORDS + SPELLED)))
def test_every_reply_is_trained_once_after_its_own_prompt(chat, messages):
    turns = with_kimi_ids(checked_messages(messages))
    expected = [
        (chat.encode(turns[:index], prompt=True), chat.reply(turn))
        for index, turn in enumerate(turns)
        if turn["role"] == "assistant"
    ]
    found = []
    for ids, mask in chat.examples(messages, thinking=True):
        edges = [at for at in range(1, len(ids)) if mask[at] != mask[at - 1]] + [len(ids)]
        found += [(ids[:a], ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    assert found == expected


def test_a_conversation_grows_without_tokenizing_a_reply_again(chats):
    for chat in chats:
        grown = chat.encode(ROUND[:1], [LOOKUP], prompt=True) + chat.reply(ROUND[1])
        grown += chat.after_reply(ROUND[1], ROUND[2:3])
        assert grown == chat.encode(ROUND[:3], [LOOKUP], prompt=True)


def test_an_image_gets_a_placeholder_for_each_of_its_tokens(chat):
    parts = [IMAGE, {"type": "text", "text": "<|media_pad|>"}, IMAGE]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Two."}]
    ids = chat.encode(messages, image_tokens=[3, 2])
    image = "<|media_begin|>image<|media_content|>{}<|media_end|>\n".format
    pad = "<|media_pad|>"
    assert image(pad * 3) + pad + image(pad * 2) in chat.tokenizer.decode(ids)
    assert ids.count(chat.tokenizer.control_ids[pad]) == 5
    assert chat.examples(messages, image_tokens=[3, 2])[0].ids == ids
    with pytest.raises(UserError, match=r"image_tokens .*1 .* 2 "):
        chat.encode(messages, image_tokens=[3])


@pytest.mark.parametrize(
    ("messages", "tools", "message"),
    [
        ([], None, '^messages: .*"role"'),
        ("Hi", None, "^messages: .*str"),
        (["Hi"], None, "^messages.0: .*str"),
        ([{"role": "asistant"}], None, "messages.0.role: .*'assistant'"),
        ([{"role": "user", "content": 3}], None, "messages.0.content: .*int"),
        ([{"role": "user", "content": [{"type": "audio"}]}], None, "content.0.type: 'audio'"),
        ([{"role": "user", "reasoning_content": "x"}], None, "messages.0.reasoning_content: "),
        ([{"role": "assistant", "tool_calls": [{}]}], None, 'tool_calls.0: .*"name"'),
        (ROUND, [{"name": "f", "parameters": "x"}], "tools.0.parameters"),
        (ROUND, [{"name": "f", "parameters": {"properties": 3}}], "template .*'int'"),
    ],
)
def test_a_bad_message_is_named(chat, messages, tools, message):
    with pytest.raises(UserError, match=message):
        chat.encode(messages, tools)


def test_half_a_surrogate_pair_is_replaced(chat):
    assert "a\ufffdb" in chat.tokenizer.decode(
        chat.encode([{"role": "user", "content": "a\ud83db"}])
    )


def test_a_tokenizer_without_a_template_is_told_how_to_get_one():
    with pytest.raises(UserError, match=r"bytes\+chat"):
        Chat(load_tokenizer("bytes"))
