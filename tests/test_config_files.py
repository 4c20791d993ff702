"""YAML as people write it, and as it is stored."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimijax.config.base import leaves
from kimijax.config.loading import CONFIG_BYTES, EXTENDS, parse_overrides, parse_yaml, to_yaml
from kimijax.errors import UserError
from kimijax.sweeps import Study, load_study
from kimijax.sweeps.arms import expand_arms
from kimijax.train import load_run_config

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
WORDS = st.text("0123456789_-+.:eEox=~<, ", max_size=6) | st.sampled_from(["no", "on", "null"])
VALUES = st.recursive(
    SCALARS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
PIECES = [
    *"[]{},:-?#|>'\"\\\n\t a1",
    ": ",
    "&a ",
    "*a",
    "<<: ",
    "---\n",
    "%YAML 1.3\n",
    "0x",
    "0b_",
]
PIECES += [f"!!{tag} " for tag in ("int", "float", "bool", "set", "map", "seq", "timestamp")]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    def write(content):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    file = tmp_path_factory.mktemp("yaml") / "config.yaml"
    return write


def test_names_that_look_like_other_things(written):
    text = "base: tiny\nname: 2026-01-05\narms: {on: {}, off: {}, 1e-3: {}}\nbaseline: off"
    study = load_study(written(text))
    assert [arm.name for arm in expand_arms(study)] == ["off", "on", "1e-3"]
    assert study.name == "2026-01-05"


def test_a_leading_zero_is_not_octal(written):
    assert load_run_config(written("extends: tiny\ntrain.steps: 0100")).train.steps == 100
    study = load_study(written("base: tiny\nname: 007\nrungs: [064, 128]\nseeds: 02"))
    assert (study.name, study.rungs[0].width, study.seeds) == ("007", 64, (0, 1))


@pytest.mark.parametrize("text", ["[512, 1,024]", "[512, 1,536]", "[1,024]", "{steps: 10,500}"])
def test_a_thousands_separator_is_named(text):
    with pytest.raises(UserError, match=r"line 2: \d+,\d+ "):
        parse_yaml(f"base: tiny\nrungs: {text}", "study.yaml")


def test_a_list_needs_no_spaces():
    assert parse_overrides(["rungs=[64,128,256]"]) == {"rungs": [64, 128, 256]}


@pytest.mark.parametrize("name", ["kda.v2", "lr0.01"])
def test_a_dot_in_a_name_is_given_as_the_cause(written, name):
    with pytest.raises(UserError, match="a name cannot hold a dot"):
        load_study(written(f"base: tiny\narms:\n  {name}: {{model.layers: 2}}"))


@pytest.mark.parametrize(("yes", "no"), [("yes", "no"), ("On", "OFF")])
def test_yes_and_no_switch_things(written, yes, no):
    text = f"extends: tiny\nmodel: {{scan: {no}, tie_embeddings: {yes}}}\nrl: {no}\n"
    config = load_run_config(written(text + f"stages: {{a: {{steps: 2, rl: {no}}}, b: {no}}}"))
    assert (config.model.scan, config.model.tie_embeddings) == (False, True)
    assert (config.rl, list(config.stages)) == (None, ["a"])
    study = written(f"base: tiny\narms: {{a: {{}}, b: {{}}, c: {no}}}\nrates: {{b: 0.1}}")
    study = load_study(study, parse_overrides([f"arms.b={no}"]))
    assert (list(study.arms), study.rates) == (["a"], {})


def test_what_yaml_1_1_left_unquoted_is_still_text():
    stored = "paths: [08, 0o17, 2026-1-5]\neps: 1.0e-05\nname: 'on'"
    assert parse_yaml(stored, "") == {
        "paths": ["08", "0o17", "2026-1-5"],
        "eps": 1e-5,
        "name": "on",
    }
    assert to_yaml({"eps": 1e-5, "a": [1]}) == "eps: 1.0e-05\na:\n- 1\n"


def test_aliases_and_merges_are_read():
    text = "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}"
    assert parse_yaml(text, "") == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}


def bomb(first, repeat):
    levels = (f"a{i + 1}: &a{i + 1} {repeat % ', '.join([f'*a{i}'] * 9)}" for i in range(9))
    return "\n".join([f"a0: &a0 {first}", *levels])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (bomb("[x]", "[%s]"), "bytes"),
        (bomb("{x: 1}", "{<<: [%s]}"), "bytes"),
        ("#" * (CONFIG_BYTES.most + 1), "bytes"),
        ("a: " + "[" * 2000 + "]" * 2000, "levels"),
        ("a." * 400 + "a: 1", "levels"),
        ("a: &a [*a]", "levels"),
    ],
    ids=["aliases", "merges", "size", "lists", "dots", "cycle"],
)
def test_limits(written, text, limit):
    with pytest.raises(UserError, match=f"the limit on {limit}"):
        load_run_config(written(text))


def test_a_chain_of_extends_has_a_limit(tmp_path):
    for link in range(EXTENDS.most):
        parent = f"{link - 1}.yaml" if link else "tiny"
        Path(tmp_path, f"{link}.yaml").write_text(f"extends: {parent}\nseed: {link}")
    assert load_run_config(tmp_path / f"{EXTENDS.most - 2}.yaml").seed == EXTENDS.most - 2
    with pytest.raises(UserError, match="the limit on files in a chain"):
        load_run_config(tmp_path / f"{EXTENDS.most - 1}.yaml")


@given(VALUES)
def test_what_is_written_is_read_back(value):
    assert parse_yaml(to_yaml({"key": value}), "") == {"key": value}


@settings(max_examples=300)
@given(st.binary() | st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_bytes_give_a_config_or_a_message(written, content):
    with pytest.raises(UserError):
        load_run_config(written(content))


RUN_KEYS = [key for key, _ in leaves(load_run_config("tiny").to_raw())]
RUN_KEYS += sorted({key.rpartition(".")[0] or "extends" for key in RUN_KEYS} | {"stages", "rl"})


@settings(max_examples=150)
@given(st.sampled_from(RUN_KEYS), VALUES)
def test_any_value_gives_a_run_or_a_message(written, key, value):
    with contextlib.suppress(UserError):
        assert load_run_config(written(json.dumps({"extends": "tiny", key: value}))).identity()


@settings(max_examples=150)
@given(st.sampled_from([*Study.model_fields, "arms.a", "tuning.rates", "launch.rungs"]), VALUES)
def test_any_value_gives_a_study_or_a_message(written, key, value):
    with contextlib.suppress(UserError):
        assert expand_arms(load_study(written(json.dumps({"base": "tiny", key: value}))))
