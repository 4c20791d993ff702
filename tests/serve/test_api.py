"""The official client, against a real server over a scripted engine."""

import asyncio
import base64
import http.client
import json
from unittest import mock

import hypothesis
import numpy as np
import openai
import pydantic
import pytest
from hypothesis import strategies as st

from kimijax.data import load_tokenizer
from kimijax.errors import UserError
from kimijax.serve.middleware import read_body
from kimijax.serve.server import bind_socket
from tests.serve.conftest import ADD, CHAT, HI, TOKENIZER, ScriptedEngine, serving, until
from tests.vision.files import encoded

CALLS = [{"function": {"name": "add", "arguments": f'{{"a": {a}, "b": 3}}'}} for a in (1, 2)]


def ask(client, messages=HI, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def streamed(client, **options):
    """As the client's own accumulator puts the chunks gather."""
    with client.chat.completions.stream(model="any", messages=HI, **options) as stream:
        return stream.get_final_completion()


def post(client, body, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def refusal(connection):
    response = connection.getresponse()
    message = json.load(response)["error"]["message"]
    connection.close()
    return response.status, message


@pytest.mark.parametrize("how", [ask, streamed])
def test_a_tool_round(client, engine, how):
    engine.says({"reasoning_content": "Hm, é", "tool_calls": CALLS}, {"content": "4 and 5 €"})
    choice = how(client, tools=[ADD]).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm, é")
    assert [(c.function.name, json.loads(c.function.arguments)["a"]) for c in calls] == [
        ("add", 1),
        ("add", 2),
    ]
    results = [{"role": "tool", "tool_call_id": c.id, "content": "4"} for c in calls]
    messages = [*HI, choice.message.to_dict(), *results]
    final = ask(client, messages, tools=[ADD])
    assert (final.choices[0].message.content, final.choices[0].finish_reason) == (
        "4 and 5 €",
        "stop",
    )
    assert engine.requests[-1].prompt == CHAT.encode(messages, [ADD], prompt=True)
    assert final.usage.prompt_tokens == len(engine.requests[-1].prompt)
    assert [model.id for model in client.models.list()] == ["stand-in"]


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.text("ab€", max_size=8), st.text("ab€", min_size=1, max_size=2))
def test_streamed_or_not_a_text_ends_before_its_stop(client, engine, text, stop):
    engine.says({"content": text}, {"content": text})
    whole, usage = ask(client, stop=stop, logprobs=True), {"include_usage": True}
    pieces = streamed(client, stop=stop, logprobs=True, stream_options=usage)
    for answer in whole, pieces:
        assert answer.choices[0].message.content == text.partition(stop)[0]
        assert len(answer.choices[0].logprobs.content) == answer.usage.completion_tokens
    engine.script = lambda prompt: [*text.encode(), TOKENIZER.eos_id]
    chunks = client.completions.create(
        model="any", prompt="a", max_tokens=99, stop=stop, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]
    assert not engine.running


@pytest.mark.parametrize(
    ("switch", "thinking"),
    [
        ({}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"reasoning_effort": "none"}, False),
    ],
)
def test_the_thinking_switch(client, engine, switch, thinking):
    engine.script = lambda prompt: []
    choice = ask(client, max_completion_tokens=2, extra_body=switch).choices[0]
    assert engine.requests[-1].prompt == CHAT.encode(HI, prompt=True, thinking=thinking)
    assert choice.message.to_dict()["reasoning_content" if thinking else "content"] == "xx"
    assert choice.finish_reason == "length"


class Garment(pydantic.BaseModel):
    sold: bool
    sizes: list[bool] = pydantic.Field(max_length=3)


def test_json_follows_the_reasoning_whatever_the_model_would_say(client, engine):
    engine.says(*[{"reasoning_content": "Free {text", "content": "No JSON"}] * 8)
    answer = client.chat.completions.parse(model="any", messages=HI, response_format=Garment, n=8)
    assert {choice.message.reasoning_content for choice in answer.choices} == {"Free {text"}
    assert len({choice.message.parsed.model_dump_json() for choice in answer.choices}) > 1
    engine.says({"content": (text := '{"é": [1, {"b": null}], "c":"<think>"}')})
    assert ask(client, response_format={"type": "json_object"}).choices[0].message.content == text


def test_tool_choice_forces_calls_that_fit_and_can_limit_them_to_one(client, engine):
    for choice in "required", {"type": "function", "function": {"name": "add"}}:
        engine.says({"content": "I would rather not."})
        calls = ask(client, tools=[ADD], tool_choice=choice).choices[0].message.tool_calls
        assert calls and all(json.loads(c.function.arguments)["b"] in (3, 4) for c in calls)
    engine.says({"content": "Well.\n", "tool_calls": CALLS}, {"content": "No"})
    message = ask(client, tools=[ADD], parallel_tool_calls=False).choices[0].message
    assert (message.content, len(message.tool_calls)) == ("Well.\n", 1)
    ask(client, tools=[ADD], tool_choice="none")
    assert engine.requests[-1].prompt == CHAT.encode(HI, prompt=True)


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_images_are_placed_on_their_placeholders(client, engine):
    files = [encoded(np.zeros((4, width, 3), np.uint8)) for width in (8, 12)]
    parts = [image(f"data:image/png;base64,{base64.b64encode(file).decode()}") for file in files]
    engine.says({"content": "Black"})
    ask(client, [{"role": "user", "content": [{"type": "text", "text": "<|media_pad|>"}, *parts]}])
    request = engine.requests[-1]
    pads = np.flatnonzero(np.array(request.prompt) == TOKENIZER.control_ids["<|media_pad|>"])
    assert [item.tokens for _, item in request.media] == [2, 3]
    assert [at + n for at, item in request.media for n in range(item.tokens)] == pads.tolist()


def showing(url):
    return {"messages": [{"role": "user", "content": [image(url)]}]}


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_bad_requests_are_told_why_and_reach_no_engine(client, engine):
    own = f"{client.base_url}models"
    faults = [
        ("{", "JSON"),
        ("[" * 5000, "JSON"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "JSON"),
        ("[]", "the body"),
        ("{}", "messages:"),
        ({"messages": [{"role": "usr"}]}, "'user'"),
        ({"messages": [{"role": "user", "content": "x" * 999}]}, "max_length"),
        ({"max_tokens": 999, "stream": True}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 10**50}, "top_k"),
        ({"logit_bias": {"1": 5}}, "logit_bias:"),
        ({"tool_choice": "required"}, "tool_choice:"),
        ({"tools": [ADD], "tool_choice": {"function": {"name": "ad"}}}, "'add'"),
        (shaped({"type": "colour"}), "colour"),
        (shaped({"$ref": own}), "schema"),
        (showing(own), "data:image/png"),
        (showing(__file__), "data:image/png"),
        (showing("data:image/png;base64,AAAA"), "content.0"),
        (showing("data:image/png;base64,A"), "base64"),
    ]
    before = len(engine.requests)
    for body, cause in faults:
        body = {"messages": HI} | body if isinstance(body, dict) else body
        status, message = refusal(post(client, body))
        assert status == 400 and cause in message
    assert refusal(post(client, b" " * 10_001))[0] == 413
    assert refusal(post(client, iter([b" " * 10_001])))[0] == 413  # with no stated length
    assert refusal(post(client, {"messages": HI}, "/chat/completions"))[0] == 404
    assert refusal(post(client, {"messages": HI}, "/episodes/a/v1/chat/completions"))[0] == 404
    assert refusal(post(client, {"messages": HI}, Origin="null"))[0] == 403
    assert refusal(post(client, {"prompt": [999]}, "/v1/completions"))[0] == 400
    assert len(engine.requests) == before


@pytest.mark.parametrize(("pieces", "unread"), [(3, 0), (100, 95)])
def test_an_oversized_body_is_read_to_its_end_unless_it_is_far_too_large(pieces, unread):
    left = [b" " * 10] * pieces

    async def stream():
        while left:
            yield left.pop()

    with pytest.raises(UserError, match="10 bytes"):
        asyncio.run(read_body(mock.Mock(headers={}, stream=stream), 10))
    assert len(left) == unread


@pytest.mark.parametrize("stream", [False, True])
def test_an_abandoned_request_leaves_the_engine(client, engine, stream):
    engine.script = lambda prompt: []  # for ever
    connection = post(client, {"messages": HI, "stream": stream, "n": 2})
    until(lambda: len(engine.running) == 2)
    connection.close()
    until(lambda: not engine.running)


def test_a_failure_of_the_engine_is_told_only_to_the_log(client, engine, caplog):
    engine.script = lambda prompt: []
    with mock.patch.object(engine, "step", side_effect=MemoryError("/secret/path")):
        status, message = refusal(post(client, {"messages": HI, "stream": True}))
    assert status == 500 and "secret" not in message and not engine.running
    assert ask(client, max_tokens=1).usage.completion_tokens == 1


def test_a_model_with_no_template_completes_text_for_those_with_the_key():
    engine = ScriptedEngine()
    engine.script = lambda prompt: prompt * 3
    with serving(engine, load_tokenizer("bytes"), key="key") as client:
        answer = client.completions.create(model="", prompt=["a", "b"], max_tokens=2, logprobs=0)
        assert [(c.index, c.text) for c in answer.choices] == [(0, "aa"), (1, "bb")]
        assert answer.choices[0].logprobs.token_logprobs == [-97 / 256] * 2
        with pytest.raises(openai.BadRequestError, match="/v1/completions"):
            ask(client)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with pytest.raises(UserError, match="--port"):
            bind_socket("127.0.0.1", client.base_url.port)
