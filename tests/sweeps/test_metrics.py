"""What a study's verdict is about: one text for all arms, named sets, tasks, and one size."""

import json
import random

import pytest
import scipy.stats

from kimijax.config.loading import to_yaml
from kimijax.errors import UserError
from kimijax.fit import compare, read_table
from kimijax.report import write_report
from kimijax.sweeps import load_study, plan_study, run_study


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.fixture
def other_text(tmp_path):
    rng = random.Random(1)
    texts = (" ".join(rng.choices(["width", "depth", "rate"], k=50)) for _ in range(500))
    return write_lines(tmp_path / "other.jsonl", ({"text": text} for text in texts))


@pytest.fixture
def quiz(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    examples = ({"question": f"{'rung ' * n}tru", "choices": ["nk", "qz"]} for n in range(8))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": write_lines(tmp_path / "quiz.jsonl", examples)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
    }
    (tmp_path / "quiz.yaml").write_text(to_yaml(task))
    return str(tmp_path / "quiz.yaml")


def own_text(study_file):
    return str(study_file.with_name("text.jsonl"))


def test_one_size_gives_a_paired_difference_and_a_report_of_it(lab):
    verdict = lab.run(rungs=[16], seeds=3).to_raw()
    losses = {
        arm: [float(row["loss"]) for row in lab.table() if row["arm"] == arm]
        for arm in ("muon", "adamw")
    }
    low, high = scipy.stats.ttest_rel(*losses.values()).confidence_interval()
    gap = verdict["verdicts"]["muon"]["difference"]
    assert (gap["low"], gap["value"], gap["high"]) == pytest.approx((low, (low + high) / 2, high))
    assert lab.read("verdict.json")["verdicts"] == verdict["verdicts"]
    page = write_report(lab.out).read_text()
    assert verdict["verdicts"]["muon"]["sentence"] in page and f"{low:+.3g} to {high:+.3g}" in page
    assert (lab.out / "report/seeds.svg").exists() and "multiplier" not in page


def test_arms_with_the_same_data_need_no_common_text(lab):
    verdict = lab.run(rungs=[16]).to_raw()
    assert (verdict["metric"], verdict["common_text"]) == ("loss", None)
    assert not any(config.data.eval for config in lab.started)


@pytest.mark.parametrize(
    ("change", "metric"),
    [
        ({"data.held_out": 0.1}, "common_loss"),
        ({"train.seq_len": 32}, "common_loss"),
        ({"data.tokenizer": "bpe:260"}, "common_bits_per_byte"),
    ],
)
def test_arms_that_would_be_scored_differently_get_a_common_text(lab, change, metric):
    verdict = lab.run(rungs=[16], seeds=2, arms={"muon": change}).to_raw()
    assert verdict["metric"] == read_table(lab.out).columns["loss"] == metric
    assert len({config.data.eval["common"] for config in lab.started}) == 1


def test_arms_on_different_tasks_get_no_verdict(lab):
    tasks = {"adamw": {"data.task": "palindrome"}, "muon": {"data.task": "stack"}}
    settings = {"base.data.sources": ["python"], "base.train.seq_len": 64, "arms": tasks}
    assert not lab.run(rungs=[16], **settings).to_raw()["verdicts"]
    assert "`metric`" in lab.read("verdict.json")["no_fit"]


def test_a_set_that_is_added_later_is_scored_without_training(lab, other_text):
    before = lab.run(tuning={"rates": [0.002, 0.004], "widen": 0}).to_raw()
    settings = {"tuning": {"rates": [0.002, 0.004], "widen": 0}, "data.eval.other": other_text}
    assert plan_study(lab.study(**settings), lab.out).flops_left == 0
    after = lab.run(**settings).to_raw()
    assert (len(lab.started), lab.flops_spent) == (len(lab.table()), 0)
    assert after["verdicts"] == before["verdicts"] == after["metrics"]["loss"]["verdicts"]
    assert after["metrics"]["other_loss"]["verdicts"]["muon"]["outcome"] == "better"
    for row in lab.table():
        assert float(row["other_loss"]) == pytest.approx(float(row["loss"]) - 0.5)
    assert "other_loss" in write_report(lab.out).read_text()
    lab.run(**settings)
    assert not lab.started


def test_a_set_must_be_the_same_for_all_arms(lab, other_text):
    with pytest.raises(UserError, match=r"data\.eval\.other .* muon .* adamw"):
        lab.run(**{"arms.muon.data.eval.other": other_text})


def test_the_verdict_can_be_about_a_task(lab, quiz):
    settings = {"data.eval.quiz": quiz, "metric": "quiz", "seeds": 2, "hold_out": True}
    verdict = lab.run(**settings).to_raw()
    muon = verdict["verdicts"]["muon"]
    assert (verdict["metric"], verdict["higher_is_better"]) == ("quiz_acc", True)
    assert 1 < muon["low"] < lab.gain < muon["high"]
    for check in verdict["held_out"]:
        assert 0 < check["actual"] < 1 and check["loss"] == pytest.approx(check["actual"], abs=0.01)
    table = read_table(lab.out)
    again = compare(table.results(), "adamw", higher_is_better=table.higher_is_better)
    assert again.verdicts["muon"].low == pytest.approx(muon["low"])
    assert "quiz_acc" in write_report(lab.out).read_text()


def test_arms_that_ran_on_other_software_are_flagged(lab):
    lab.versions = lambda config: {"jax": "2.0" if config.optimizer.kind == "muon" else "1.0"}
    findings = lab.run(rungs=[16]).to_raw()["fairness"]["findings"]
    [message] = [each["message"] for each in findings if each["kind"] == "different_software"]
    assert "jax (2.0 against 1.0)" in message
    assert message in write_report(lab.out).read_text()


def test_partly_shared_seeds_are_told_from_unshared_ones(lab):
    messages = set()
    for seeds in ([0, 1], [7]):
        findings = plan_study(lab.study(**{"seeds": 3, "arms.muon.seeds": seeds}), lab.out).findings
        [message] = [each.message for each in findings if each.kind == "unpaired_seeds"]
        messages.add(message)
    assert len(messages) == 2 and all("muon" in each and "adamw" in each for each in messages)


@pytest.mark.exhaustive
def test_an_arm_that_trains_on_junk_loses(study_file, quiz, tmp_path):
    rng = random.Random(0)
    easy = ({"text": "".join(rng.choices(["hoo", "hee"], k=333))} for _ in range(500))
    junk, real = write_lines(tmp_path / "junk.jsonl", easy), own_text(study_file)

    def mixed(share):
        return {
            "data.sources": [{"path": real, "weight": 1 - share}, {"path": junk, "weight": share}]
        }

    settings = {
        "arms": {"adamw": mixed(0.05), "muon": False, "junk": mixed(0.5)},
        "rungs": [32],
        "seeds": 2,
        "train": {"steps": 60, "batch_size": 16, "eval_tokens": 8192},
        "data.eval.quiz": quiz,
    }
    out = tmp_path / "out"
    verdict = run_study(load_study(study_file, settings), out).to_raw()
    assert verdict["verdicts"]["junk"]["difference"]["value"] > 0
    assert verdict["metrics"]["quiz_acc"]["verdicts"]["junk"]["difference"]["seeds"] == 2
    own = read_table(out, columns={"loss": "loss"}).results()
    assert compare(own, "adamw").verdicts["junk"].difference.value < 0, "its own text flatters it"
