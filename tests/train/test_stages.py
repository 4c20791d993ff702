import json
import re
import shlex
from pathlib import Path
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import kimijax
from kimijax import checkpoint, params
from kimijax.config.loading import parse_overrides, to_yaml
from kimijax.errors import UserError
from kimijax.export import export_model, import_model, score_model
from kimijax.results.run_log import RunLog
from kimijax.runs.corpora import open_corpora
from kimijax.runs.stage_config import share_out
from kimijax.runs.stages import stages_of
from kimijax.train import RunFolder, load_run_config, plan, resume, train
from tests.data.test_unseen import sides
from tests.train.interrupted import train_until

YARN = {"kind": "yarn", "factor": 4, "original_length": 32}


@pytest.fixture(scope="module")
def staged_file(small_file):
    """The first stage is the start of `small_run`, and shares its compiled step."""
    stages = {
        "main": {"steps": 6},
        "long": {
            "steps": 4,
            "train": {"seq_len": 64, "batch_size": 2},
            "data.sources": [str(small_file.parent / "*9.txt")],
            "model.mixers.mla.rope": YARN,
        },
        "ffn": {
            "steps": 3,
            "trains": ["*.ffn", "head"],
            "freezes": "*.down",
            "optimizer": "muon_clip",
        },
    }
    settings = {"extends": str(small_file), "train.log_every": 1, "stages": stages}
    small_file.with_name("staged.yaml").write_text(to_yaml(settings))
    return small_file.with_name("staged.yaml")


@pytest.fixture(scope="module")
def staged(staged_file):
    return load_run_config(staged_file)


@pytest.fixture(scope="module")
def whole(staged, tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("staged"))
    train(staged, folder.path)
    return folder


def weights_at(folder, step):
    outline = params.arrays(folder.model())
    return checkpoint.restore(folder.checkpoints / str(step), "weights", outline)


def steps_of(config):
    return {stage.name: stage.steps for stage in stages_of(config)}


@hypothesis.given(st.lists(st.integers(1, 10**6), min_size=1, max_size=6), st.integers(0, 10**4))
def test_steps_are_shared_out_whole_and_fairly(shares, extra):
    total = len(shares) + extra
    steps = share_out(total, shares)
    assert sum(steps) == total and min(steps) >= 1
    assert np.abs(steps - total * np.divide(shares, sum(shares))).max() <= len(shares)
    assert share_out(sum(shares), shares) == shares


def test_the_total_is_the_sum_until_it_is_set(staged_file, staged, tmp_path):
    assert staged.train.steps == 13
    (tmp_path / "double.yaml").write_text(f"extends: {staged_file}\ntrain.steps: 26")
    double = load_run_config(tmp_path / "double.yaml")
    assert steps_of(double) == {"main": 12, "long": 8, "ffn": 6}
    assert steps_of(double.override({"seed": 1})) == steps_of(double)
    for changes, expected in [
        ({"train.steps": 5}, {"main": 2, "long": 2, "ffn": 1}),
        ({"train.steps": 1}, {"main": 1, "long": 1, "ffn": 1}),
        ({"stages.long.steps": 40}, {"main": 6, "long": 40, "ffn": 3}),
        ({"stages.long": False}, {"main": 6, "ffn": 3}),
        ({"stages": None, "train.steps": 9}, {None: 9}),
    ]:
        assert steps_of(load_run_config(staged_file, changes)) == expected


def test_a_stage_inherits_changes_and_set_reaches_every_stage(staged_file, staged):
    def lengths(config):
        return [stage.config.train.seq_len for stage in stages_of(config)]

    assert lengths(staged) == [32, 64, 64]
    assert lengths(load_run_config(staged_file, {"train.seq_len": 16})) == [16, 16, 16]
    changes = {"train.seq_len": 16, "stages.long.train.seq_len": 48}
    assert lengths(load_run_config(staged_file, changes)) == [16, 48, 48]


def test_one_schedule_spans_the_stages_until_one_sets_its_own(staged):
    def rates(config):
        return [s.learning_rate(step) for s in stages_of(config) for step in range(s.start, s.stop)]

    def plain(steps, **changes):
        return rates(staged.override({"stages": None, "train.steps": steps, **changes}))

    assert rates(staged) == plain(13)
    own = {"lr": 0.1, "schedule.warmup_steps": 3}
    assert rates(staged.override({"stages.long.optimizer": own})) == plain(6) + plain(
        7, optimizer=own
    )


def test_what_decides_the_result_is_in_the_identity(staged, config):
    assert "stages" not in config.identity() | config.to_raw()
    execution = {"stages.long.mesh.context": 2, "stages.long.train.log_every": 3}
    assert staged.override(execution).identity() == staged.identity()
    for key, value in {
        "steps": 5,
        "freezes": "head",
        "optimizer.lr": 1,
        "train.seq_len": 8,
    }.items():
        assert staged.override({f"stages.long.{key}": value}).identity() != staged.identity()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.mlp.hidden": 8}, r"stages.long changes the model's weights: .*ffn"),
        ({"model.layers": 2}, "stages.long changes the model's weights"),
        ({"train.seq_lne": 8}, r"stages.long: train.seq_lne: unknown key. Did you mean 'seq_len'"),
        ({"train.steps": 8}, "a stage's length is its `steps`"),
        ({"seed": 1}, "seed holds for the whole run"),
        ({"data.tokenizer": "bpe:300"}, "data.tokenizer holds for the whole run"),
        ({"trains": "haed"}, "'haed' matches no weight. Did you mean 'head'"),
        ({"freezes": "*"}, "trains no weight"),
        ({"data.sources": "no-such-text"}, "stages.long: .*no-such-text"),
        ({"data": {"sources": "python", "task": "palindrome"}}, "other tokens"),
        ({"mesh.context": 64}, "stages.long: .*needs 64 devices"),
    ],
)
def test_a_bad_later_stage_is_refused_before_any_training(staged, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(staged.override({"stages.long": changes}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_later_text_takes_the_tokenizer_that_was_trained_on_the_first(staged):
    first, second, third = open_corpora(staged.override({"data.tokenizer": "bpe:270"}))
    assert first.tokenizer.fingerprint == second.tokenizer.fingerprint
    assert first.fingerprint != second.fingerprint == third.fingerprint


def test_rows_name_their_stage_and_the_totals_count_all(staged, whole):
    rows, record = whole.metrics(), whole.record()
    trained = [row for row in rows if "loss" in row]
    assert [row["stage"] for row in trained] == ["main"] * 6 + ["long"] * 4 + ["ffn"] * 3
    evaluated = [(row["step"], row["stage"]) for row in rows if "eval_loss" in row]
    assert evaluated == [(6, "main"), (10, "long"), (13, "ffn")]
    assert whole.checkpoint_steps() == [6, 10, 13]
    assert trained[-1]["tokens"] == record.tokens == 6 * 8 * 32 + 7 * 2 * 64
    cost = whole.config().model.flops_per_token
    assert record.flops == plan(staged).flops == 6 * 8 * 32 * cost(32) + 7 * 2 * 64 * cost(64)
    spent = RunLog(whole.path).flops_at(np.array([6, 13]))
    assert spent == pytest.approx([6 * 8 * 32 * cost(32), record.flops])


def test_only_the_chosen_weights_move(whole):
    before, after = weights_at(whole, 10), weights_at(whole, 13)
    moved = {path.split(".")[-1] for path in before if (before[path] != after[path]).any()}
    assert moved == {"gate", "up", "head"}


def test_a_stage_that_changes_nothing_is_invisible(small_file, small_run, history, tmp_path):
    stages = {"one": {"steps": 60}, "two": {"steps": 140}}
    train(load_run_config(small_file, {"stages": stages}), tmp_path)
    rows = [{k: v for k, v in row.items() if k != "stage"} for row in history(tmp_path)]
    assert rows == history(small_run.path)


def test_a_run_that_dies_in_and_between_stages_ends_the_same(staged, whole, history, tmp_path):
    config = staged.override({"train.checkpoint_every": 4})
    dying = mock.patch.object(resume, "next_stage", side_effect=KeyboardInterrupt)
    with dying, pytest.raises(KeyboardInterrupt):
        train(config, tmp_path)
    assert kimijax.load(tmp_path).config.mixers["mla"].rope is None
    train_until(9, config, tmp_path)
    assert kimijax.load(tmp_path).config.mixers["mla"].rope.kind == "yarn"
    train_until(11, config, tmp_path)
    train(staged, tmp_path)
    assert history(tmp_path) == history(whole.path)
    with pytest.raises(UserError, match=r"stages.long.train.seq_len .*64.*48"):
        train(staged.override({"stages.long.train.seq_len": 48}), tmp_path)


def test_a_stage_on_some_files_of_an_earlier_one_is_scored_on_unseen_text(
    staged, small_file, tmp_path
):
    config = staged.override({"stages.long.data.sources": [str(small_file.parent / "1*.txt")]})
    first, later, _ = open_corpora(config)
    trained, scored = "".join(sides(first)[0]), sides(later)[1]
    assert scored and not any(text in trained for text in scored)
    record = train(config, tmp_path)
    assert score_model(tmp_path).loss == pytest.approx(record.loss, rel=1e-5)


def test_a_run_forks_from_any_other_that_began_alike(staged, whole, history, tmp_path):
    plain = staged.override({"stages": None, "train.steps": 10, "train.keep_steps": [6]})
    train(plain, tmp_path / "plain")
    fork = {"train.fork": {"run": str(tmp_path / "plain"), "step": 6}}
    train(staged.override(fork), tmp_path / "fork")
    assert history(tmp_path / "fork") == history(whole.path)
    with pytest.raises(UserError, match=r"^train\.fork: .*`init`"):
        train(staged.override(fork | {"train.fork.step": 10}), tmp_path / "refused")


def test_a_changed_later_stage_is_told_where_to_fork(staged, whole, history, tmp_path):
    def refusal(changes):
        with pytest.raises(UserError, match="--out") as error:
            train(staged.override(changes), whole.path)
        return str(error.value)

    assert "fork" not in refusal({"seed": 1})
    assert "saves 6 steps" in refusal({"stages.long.train.seq_len": 48})
    changed = {"stages.ffn.optimizer.lr": 1e-4}
    advice = re.search("--set (.*) saves 10 steps", refusal(changed))
    train(staged.override(changed | parse_overrides(shlex.split(advice[1]))), tmp_path / "fork")
    train(staged.override(changed), tmp_path / "afresh")
    assert history(tmp_path / "fork") == history(tmp_path / "afresh") != history(whole.path)


def test_eval_and_export_use_the_last_stage(whole, tmp_path, caplog):
    score = score_model(whole.path)
    assert (score.seq_len, score.loss) == (64, pytest.approx(whole.record().loss, rel=1e-6))
    assert "text has changed" not in caplog.text
    export_model(whole.path, tmp_path / "out", verified=False)
    settings = json.loads((tmp_path / "out/config.json").read_text())
    assert settings["max_position_embeddings"] == 128
    assert settings["rope_scaling"]["rope_type"] == "yarn"
    assert f"tokens: {whole.record().tokens}" in (tmp_path / "out/README.md").read_text()


def test_an_earlier_stage_opens_by_its_checkpoint(whole):
    score = score_model(whole.checkpoints / "6")
    (logged,) = [
        row["eval_loss"] for row in whole.metrics() if row["step"] == 6 and "lr" not in row
    ]
    assert (score.seq_len, score.loss) == (32, pytest.approx(logged, rel=1e-6))
    with pytest.raises(UserError, match=r"\[6, 10, 13\].* 7"):
        kimijax.load(whole.checkpoints / "7")


def test_a_yarn_stage_lengthens_an_imported_model(staged, tmp_path):
    base = staged.override({"stages.ffn": False})
    train(base.override({"stages.long": False}), tmp_path / "short")
    export_model(tmp_path / "short", tmp_path / "first", verified=False)
    import_model(tmp_path / "first", tmp_path / "imported")
    train(base.override({"init": str(tmp_path / "imported")}), tmp_path / "long")
    export_model(tmp_path / "long", tmp_path / "second", verified=False)
    files = [tmp_path / name / "config.json" for name in ("first", "second")]
    assert [json.loads(f.read_text())["max_position_embeddings"] for f in files] == [32, 128]


@pytest.mark.slow
@pytest.mark.four_devices
def test_a_later_stage_may_take_another_mesh(staged, whole, tmp_path):
    meshes = {"stages.main.mesh.data": 4, "stages.long.mesh": {"data": 1, "context": 4}}
    record = train(staged.override({"stages.ffn": False, **meshes}), tmp_path)
    losses = [
        [row["loss"] for row in folder.metrics() if "loss" in row][:9]
        for folder in (RunFolder(tmp_path), whole)
    ]
    assert record.status == "finished" and losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_stage_that_is_not_there_cannot_be_left_out():
    with pytest.raises(UserError, match=r"^stages\..*'long'"):
        load_run_config(
            Path(__file__).parents[2] / "configs/long-context.yaml", {"stages.lnog": False}
        )


def test_a_stage_that_restores_a_default_makes_another_run(small_file):
    settings = {
        "optimizer.embedding_lr_factor": 4,
        "stages": {"a": {"steps": 2}, "b": {"steps": 2}},
    }
    config = load_run_config(small_file, settings)
    restored = config.override({"stages.b.optimizer.embedding_lr_factor": 1})
    assert restored.identity() != config.identity()
