"""Tables, tokenizers and model folders give a result or a message, whatever they hold."""

import base64
import contextlib
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kimijax.data import load_tokenizer
from kimijax.errors import UserError
from kimijax.export import export_model, open_model
from kimijax.fit import read_table
from tests.data.chat.shapes import JSON
from tests.data.test_any_records import changed
from tests.export import zoo

DEEP = b'{"a":' * 10**5
PLACES = st.lists(st.integers(0, 60), min_size=1, max_size=3)
VALUES = JSON | st.sampled_from([-1, 0, 10**9, 10**30, 1e308, 0.5])
WORDS = ["arm", "loss", "params", "tokens", "flops", "seed", "seconds", "a", "1", "2.5", "1e999"]
WORDS += ["-3", "nan", "1:02:03", "4M", "(B)", "#", *'",;\t\n{}[]:|']
CELLS = st.lists(st.sampled_from(WORDS), max_size=2).map("".join)
ROWS = st.lists(st.lists(CELLS, min_size=4, max_size=4).map(",".join), max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("any")


@settings(max_examples=500)
@given(
    st.binary()
    | st.lists(st.sampled_from(WORDS)).map(lambda words: "".join(words).encode())
    | ROWS.map(lambda rows: "\n".join(["params,tokens,loss,seconds", *rows]).encode())
    | st.dictionaries(st.sampled_from(WORDS[:7]), VALUES).map(lambda row: json.dumps(row).encode())
)
@example(DEEP)
@example(b'{"loss": ' + b"9" * 5000 + b"}")
def test_tables(folder, content):
    (folder / "results.csv").write_bytes(content)
    with contextlib.suppress(UserError):
        assert all(row.loss > 0 for row in read_table(folder / "results.csv").results())


@pytest.mark.parametrize("name", ["tokenizer.json", "tiktoken.model", "tokenizer_config.json"])
@given(st.binary(), PLACES, VALUES)
@example(DEEP, [0], None)
def test_tokenizers(folder, name, content, place, value):
    (folder := folder / name.replace(".", "-")).mkdir(exist_ok=True)
    ranks = (b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    (folder / "tiktoken.model").write_bytes(b"".join(ranks))
    sound = {"eos_token": "b", "eos_token_id": 2, "added_tokens_decoder": {"256": {"content": "b"}}}
    for written in (content, json.dumps(changed(sound, place, value)).encode()):
        (folder / name).write_bytes(written)
        with contextlib.suppress(UserError):
            assert load_tokenizer(folder).encode("a")


@pytest.fixture(
    scope="module", params=["deepseek_v3-rank-groups-yarn-tied", "kimi_linear-plain", "kimijax-k3"]
)
def exported(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    zoo.save_run(root / "run", zoo.model_config(zoo.CASES[request.param]))
    export_model(root / "run", root / "out", verified=False)
    (root / "out/kimijax.json").unlink()
    return root / "out", zoo.read_json(root / "out/config.json")


@given(st.binary(), PLACES, VALUES)
@example(DEEP, [0], None)
def test_a_models_config(exported, content, place, value):
    folder, sound = exported
    for written in (content, json.dumps(changed(sound, place, value)).encode()):
        (folder / "config.json").write_bytes(written)
        with contextlib.suppress(UserError):
            assert open_model(folder).config.width == 24
