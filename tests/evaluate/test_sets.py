"""Runs are scored on named sets, at any time, without becoming other runs."""

import dataclasses
import json
import math
import re
import shutil

import pytest
from typer.testing import CliRunner

from kimijax.cli import app
from kimijax.data import Source
from kimijax.errors import UserError
from kimijax.export import score_model
from kimijax.train import RunFolder, eval_sets, load_run_config, on_one_yardstick, train
from kimijax.train.provenance import with_provenance


@pytest.fixture(scope="module")
def small(small_file):
    return load_run_config(small_file)


@pytest.fixture
def sums(tmp_path):
    path = tmp_path / "sums.txt"
    path.write_text("".join(f"{n} plus {n} is {2 * n} – naïve.\n" for n in range(20)))  # noqa: RUF001
    return {"data.eval.sums": {"sources": str(path), "max_bytes": 10_000}}


@pytest.fixture
def copy(small_run, tmp_path):
    return RunFolder(shutil.copytree(small_run.path, tmp_path / "copy"))


def test_a_set_is_in_every_evaluation_row_and_changes_no_weight(small, small_run, sums, tmp_path):
    config, folder = small.override(sums), RunFolder(tmp_path / "run")
    record = train(config, folder.path)
    assert config.identity() == small.identity() and record.loss == small_run.record().loss
    rows = [row for row in folder.metrics() if "eval_loss" in row]
    assert len({row["sums_loss"] for row in rows}) == len(rows) == 10

    alone = score_model(folder.path, [Source(path=str(tmp_path / "sums.txt"))])
    assert alone.bytes == (tmp_path / "sums.txt").stat().st_size
    wanted = pytest.approx({"loss": alone.loss, "bits_per_byte": alone.bits_per_byte}, rel=1e-5)
    assert folder.scores() == {eval_sets(config)["sums"].fingerprint: wanted}
    assert {key: rows[-1][f"sums_{key}"] for key in ("loss", "bits_per_byte")} == wanted


def test_a_finished_run_is_scored_on_new_sets_alone(small, copy, sums, tmp_path):
    def others():
        files = (file for file in copy.path.rglob("*") if file.is_file())
        return {file: file.read_bytes() for file in files if file.name != "scores.json"}

    before, config = others(), small.override(sums)
    assert copy.scores() == {} and train(config, copy.path) == copy.record()
    ((first, scores),) = copy.scores().items()
    copy.write_scores({first: {"loss": math.pi}})
    (tmp_path / "more.txt").write_text("3 times 4 is 12.\n")
    train(config.override({"data.eval.more": str(tmp_path / "more.txt")}), copy.path)
    assert copy.scores()[first] == {"loss": math.pi} and len(copy.scores()) == 2

    (tmp_path / "sums.txt").write_text("1 plus 1 is 2.\n")
    train(config, copy.path)
    assert copy.scores()[eval_sets(config)["sums"].fingerprint]["loss"] != scores["loss"]
    assert len(copy.scores()) == 3 and others() == before


def test_the_command_prints_them(small_file, copy, sums, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["train", str(small_file), "--out", "copy", "--set", "data.eval.sums=sums.txt"]
    scores = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["eval"]["sums"]
    assert [scores] == list(copy.scores().values())
    assert f"sums: loss {scores['loss']:.4f}, bits" in CliRunner().invoke(app, command).stdout


def test_only_the_window_and_the_text_decide_a_fingerprint(small, sums):
    def opened(changes):
        return eval_sets(small.override(sums | changes))["sums"]

    plain, longer = opened({}), opened({"stages.a.steps": 1, "stages.a.train.seq_len": 64})
    same = opened({"data.tokenizer": "bpe:300", "train.batch_size": 2, "seed": 1})
    assert same.fingerprint == plain.fingerprint != longer.fingerprint
    assert longer.contents == plain.contents != opened({"data.eval.sums.max_bytes": 300}).contents


def test_what_a_stage_or_the_starting_weights_trained_on_is_left_out(small, small_run, tmp_path):
    (tmp_path / "other.txt").write_text("".join(f"{n**7}\n" for n in range(2000)))
    tables = {"sources": small.data.sources[0].path, "max_bytes": 10**6}
    other = small.override({"data.sources": str(tmp_path / "other.txt"), "data.eval.t": tables})

    def size(changes):
        return sum(map(len, eval_sets(other.override(changes))["t"].documents))

    later = {"stages.a.steps": 1, "stages.b": {"steps": 1, "data.sources": tables["sources"]}}
    assert size({"init": str(small_run.path)}) == size(later) < 0.03 * size({})

    configs, common = on_one_yardstick([other, other.override(later)], common=False)
    assert common is None and len({eval_sets(each)["t"].contents for each in configs}) == 1


def test_arms_with_other_tokenizers_get_one_common_set_and_keep_their_identity(small):
    arms = [small, small.override({"data.tokenizer": "bpe:300", "data.held_out": 0.04})]
    configs, common = on_one_yardstick(arms)
    assert not common.favours_baseline
    assert [each.identity() for each in configs] == [each.identity() for each in arms]
    assert len({eval_sets(each)["common"].fingerprint for each in configs}) == 1


def test_a_set_of_conversations_scores_as_the_held_out_ones_do(small, tmp_path):
    turns = ([("user", f"{n}?"), ("assistant", str(n + 1))] for n in range(200))
    rows = ({"messages": [{"role": r, "content": c} for r, c in each]} for each in turns)
    (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    chat = {"sources": str(path), "format": "chat"}
    data = chat | {"tokenizer": "bytes+chat", "eval.own": chat | {"max_bytes": 10**6}}
    settings = {"steps": 2, "seq_len": 128, "eval_tokens": 10**5}
    record = train(small.override({"data": data, "train": settings}), tmp_path / "run")
    wanted = {"loss": record.loss, "bits_per_byte": record.bits_per_byte}
    assert list(RunFolder(tmp_path / "run").scores().values()) == [pytest.approx(wanted, rel=1e-5)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.eval.wiki": "absent.txt"}, "data.eval.wiki: absent.txt"),
        ({"stages.a": {"steps": 1, "data.eval.wiki": "a"}}, "stages.a.*data.eval"),
    ],
)
def test_a_bad_set_is_refused_before_anything_is_written(small, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(small.override(changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_remembers_all_that_it_was_trained_with(small, copy, caplog):
    here = with_provenance(record := copy.record())
    assert record == here and record.hardware != "cpu"
    assert {"python", "kimijax", "jax", "jaxlib", "flax", "optax"} <= record.versions.keys()

    older = {"status": "running", "versions": here.versions | {"jax": "0.1"}, "hardware": None}
    copy.write_record(dataclasses.replace(record, **older))
    with caplog.at_level("INFO"):
        resumed = train(small, copy.path)
    assert resumed.versions == here.versions | {"jax": f"0.1, then {here.versions['jax']}"}
    assert resumed.hardware == f"unknown, then {here.hardware}" and re.search(
        r"jax\D+0\.1\b", caplog.text
    )
    assert with_provenance(resumed, resumed) == resumed
