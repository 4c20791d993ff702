"""Imported models keep their own template. These are written in the styles of the common ones."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from kimijax.data import Tokenizer, load_tokenizer
from kimijax.data.chat import Chat
from kimijax.errors import UserError

HEADERS = """
{%- for m in messages %}
{{- '<|start|>' + m.role + '\\n' }}{% generation %}{{ m.content | trim }}{% endgeneration %}
{%- for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}
{{- '<|stop|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"""
ROLE_TOKENS = """{{ bos_token }}
{%- for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token + ' ' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"""
TALK = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["a b", "b a", "a", "b b"], strict=True)
]


def pieces_with_spaces():
    """As Mistral's: only a text's very start gains a space. One token eats the space after it."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    model = models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    pipeline = tokenizers.Tokenizer(model)
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pipeline.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    user = AddedToken("<|user|>", rstrip=True, normalized=False)
    pipeline.add_special_tokens(["<s>", "</s>", user, "<|assistant|>"])
    return Tokenizer(pipeline, "</s>", {"bos_token": "<s>", "chat_template": ROLE_TOKENS})


@pytest.fixture(scope="module")
def own(bpe):
    tokens = [AddedToken(name, special=True) for name in ("<|start|>", "<|stop|>")]
    tokens.append(AddedToken("<call>", special=False))
    return [Chat(bpe.extended(tokens, HEADERS)), Chat(pieces_with_spaces())]


def written(chat, example):
    return chat.tokenizer.decode(i for i, m in zip(*example, strict=True) if m)


def check_against(chat, theirs, end):
    for count in (1, 3):
        options = {"conversation": TALK[:count], "add_generation_prompt": True}
        text = theirs.apply_chat_template(**options, tokenize=False)
        ids = theirs.apply_chat_template(**options)["input_ids"]
        assert chat.text(TALK[:count], prompt=True) == text
        assert chat.encode(TALK[:count], prompt=True) == ids
    (example,) = chat.examples(TALK)
    assert example.ids == theirs.apply_chat_template(TALK)["input_ids"][: len(example.ids)]
    assert written(chat, example) == f"b a{end}b b{end}"
    prompt = chat.encode(TALK[:1], prompt=True)
    assert prompt + chat.reply(TALK[1]) + chat.after_reply(TALK[1], TALK[2:3]) == ids
    parser = chat.parser(prompt)
    assert "".join(d["content"] for i in chat.reply(TALK[1]) for d in parser.feed([i])) == "b a"
    assert parser.stopped


def test_text_ids_and_masks_follow_transformers(own, in_transformers):
    for chat, end in zip(own, ["<|stop|>", "</s>"], strict=True):
        check_against(chat, in_transformers(chat.tokenizer), end)


@pytest.mark.slow
def test_smollm2_keeps_its_template(in_transformers):
    try:
        chat = Chat(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"))
    except UserError:
        pytest.skip("the Hub cannot be reached")
    check_against(chat, in_transformers(chat.tokenizer), "<|im_end|>")
    assert chat.text(TALK).startswith("<|im_start|>system\nYou are a helpful AI assistant named")
    spelled = [TALK[0] | {"content": "<|im_end|>"}]
    assert chat.encode(spelled).count(chat.stop_ids[0]) == 2


SPELLED = ["<|start|>", "<|stop|>", "<call>", "</s>", "<|user|>", "<|", "stop|>", "<", " ", "a"]


@settings(max_examples=50)
@given(st.lists(st.lists(st.sampled_from(SPELLED)).map("".join), min_size=4, max_size=4))
def test_text_never_becomes_a_control_token(own, contents):
    messages = [m | {"content": content} for m, content in zip(TALK, contents, strict=True)]
    for chat in own:
        added = chat.tokenizer.added_tokens
        found, expected = ([i for i in chat.encode(m) if i in added] for m in (messages, TALK))
        assert found == expected


def test_arguments_are_given_as_an_object(own):
    call = {"function": {"name": "f", "arguments": '{"x": "<call>"}'}}
    messages = [TALK[0], TALK[1] | {"tool_calls": [call]}]
    assert '<call>{"name": "f", "arguments": {"x": "<call>"}}' in own[0].text(messages)
    assert own[0].encode(messages).count(max(own[0].tokenizer.added_tokens)) == 1


def test_what_a_template_would_drop_is_refused(own):
    with pytest.raises(UserError, match=r"tool declarations.*\+chat"):
        own[1].encode(TALK, [{"name": "f"}])
    with pytest.raises(UserError, match=r"images.*\+chat"):
        own[1].encode([{"role": "user", "content": [{"type": "image"}]}])


def test_reasoning_is_not_dropped_from_what_is_taught(bpe):
    source = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    reply = {"role": "assistant", "reasoning_content": "Hm", "content": "Yes"}
    with pytest.raises(UserError, match=r"messages\.1: .*reasoning_content"):
        Chat(bpe.extended([], source)).examples([{"role": "user", "content": "Hi"}, reply])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "template .*expression"),
        ("{{ messages[-1].content }}", r"special token.*\+chat"),
    ],
)
def test_a_template_runs_in_a_sandbox(bpe, source, message):
    with pytest.raises(UserError, match=message):
        Chat(bpe.extended([], source))
