"""Whatever a file of conversations, media or tasks holds, it is read or gets a message."""

import asyncio
import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimijax.config.vision import PatchConfig
from kimijax.data import Source, load_tokenizer
from kimijax.data.chat import Chat
from kimijax.data.chat.conversations import read_conversations, record_keys
from kimijax.data.chat.examples import record_examples
from kimijax.data.media.decode import Media, decode, page_texts
from kimijax.data.media.records import read_records
from kimijax.errors import UserError
from kimijax.rl.tasks import task_pools
from kimijax.rollouts import Group, ToolError, judges, load_groups, storage
from kimijax.rollouts.built_in import Questions
from kimijax.rollouts.tools.base import Tool
from kimijax.storage.integrity import write_record
from kimijax.swarm.documents import Documents
from kimijax.swarm.search import item_f1
from tests.data.chat.shapes import FILES, JSON, MESSAGES, PARTS, TEXT, TOOLS, or_any, record, some
from tests.rollouts.conftest import play
from tests.vision.files import encoded, picture
from tests.vision.test_corpus import write_tar

CHAT, VISION = Chat(load_tokenizer("bytes+chat")), PatchConfig(patch_size=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("any")).joinpath("a.png").write_bytes(encoded(picture(0)))
    return folder


def lines_of(records):
    lines = st.lists(records, min_size=1, max_size=2)
    return lines.map(lambda found: "\n".join(map(json.dumps, found)).encode()) | st.binary()


def written(path, content):
    path.write_bytes(content)
    return str(path)


@given(lines_of(record(["messages"], messages=MESSAGES, tools=TOOLS, images=FILES, split_by=TEXT)))
def test_conversations(folder, content):
    with contextlib.suppress(UserError):
        for place, found in read_conversations(Source(path=written(folder / "a.jsonl", content))):
            assert all(any(example.mask) for example in record_examples(found, place, CHAT))
            assert all(0 <= mark < 1 for mark in record_keys(found))


MEDIA = record(
    ["text"], text=TEXT, image=FILES, videos=some(FILES), pdf=FILES, file_name=TEXT, content=PARTS
)


def check_media(path):
    with contextlib.suppress(UserError):
        for document in read_records(Source(path=str(path))):
            for part in document.parts:
                assert part.encode() + b"." if isinstance(part, str) else decode(part, VISION)


@given(lines_of(MEDIA))
def test_manifests(folder, content):
    check_media(written(folder / "a.jsonl", content))


@given(lines_of(MEDIA), st.binary(), st.integers(0, 4000), st.binary(max_size=4))
def test_tar_files(folder, listed, text, at, damage):
    members = {"a.json": listed, "a.png": encoded(picture(0)), "b.txt": text, "b.jpg": text}
    content = write_tar(path := folder / "a.tar", members).read_bytes()
    check_media(written(path, content[:at] + damage + content[at + len(damage) :]))


@settings(max_examples=40)
@given(st.sampled_from(["PNG", "JPEG", "GIF", "TIFF", "PDF"]), st.floats(0, 1), st.binary())
def test_media_files(kind, where, damage):
    at = int(where * len(content := encoded(picture(0), kind)))
    content = content[:at] + damage + content[at + len(damage) :]
    for read_as in "image", "video", "pdf":
        with contextlib.suppress(UserError):
            assert decode(Media(read_as, "a file", content), VISION)
    with contextlib.suppress(UserError):
        assert page_texts(Media("pdf", "a file", content))


TASKS = record(["answer", "prompt"], answer=TEXT, prompt=TEXT, messages=MESSAGES, image=FILES)


@given(lines_of(TASKS))
def test_tasks(folder, content):
    path = written(folder / "a.jsonl", content)
    with contextlib.suppress(UserError):
        assert task_pools({"q": Questions(path=path)}, 0.1)[0]["q"].training
    with contextlib.suppress(UserError):
        for task in Documents(path=".", questions=path).tasks():
            assert 0 <= item_f1(task["prompt"], task["answer"]) <= 1


JUDGES = [judges.Exact(), judges.Ocr(), judges.Count(), judges.Boxes()]
JUDGES += [judges.Points(sigma=1), judges.Polygon()]
NUMBERS = st.lists(st.floats() | st.integers(0, 9), max_size=8)


@given(TEXT | NUMBERS.map(str), or_any(NUMBERS | NUMBERS.map(json.dumps)))
def test_verifiers(answer, truth):
    for judge in JUDGES:
        with contextlib.suppress(UserError):
            assert 0 <= judge.check(answer, truth) <= 1


async def scale(box: list[float], by: int = 2, note: str | None = None) -> list[float]:
    return [by * side for side in box]


@given(st.text() | record(["box"], box=NUMBERS, by=st.integers(0, 9), note=TEXT).map(json.dumps))
def test_tool_arguments(arguments):
    try:
        assert asyncio.run(Tool(scale)(arguments)).startswith("[")
    except ToolError as error:
        assert str(error).encode()


def changed(value, path, new):
    """With `new` at the place that the numbers of `path` lead to."""
    if not (path and value and isinstance(value, dict | list)):
        return new
    keys, value = list(value) if isinstance(value, dict) else range(len(value)), value.copy()
    key = keys[path[0] % len(keys)]
    value[key] = changed(value[key], path[1:], new)
    return value


@pytest.fixture(scope="module")
def stored(folder):
    question = {"role": "user", "content": [{"type": "image", "image": str(folder / "a.png")}]}
    group = Group.of(Questions(path="."), {"messages": [question], "answer": "a"})
    play([group], lambda dialogue: "a")
    return storage.pack([group])


@settings(max_examples=300)
@given(st.lists(st.integers(0, 16), min_size=1, max_size=7), JSON, st.binary())
def test_stored_episodes(folder, stored, path, new, content):
    write_record(file := folder / "groups.json", changed(stored, path, new), version=2)
    for _ in range(2):
        with contextlib.suppress(UserError):
            assert all(isinstance(group, Group) for group in load_groups(file))
        file.write_bytes(content)
