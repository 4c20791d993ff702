"""Studies with RL. The lab writes their evaluations, from a rule that the verdict must recover."""

import json
import re

import pytest
from scipy import stats

from kimijax.errors import UserError
from kimijax.fit.intervals import difference
from kimijax.launch import trainer
from kimijax.report import build_report
from kimijax.report.charts import style
from kimijax.report.html import Chart
from kimijax.sweeps import plan_study
from kimijax.sweeps.grid import Design, _load_base
from kimijax.train import RunFolder, load_run_config, plan

ENVIRONMENT = {"kind": "questions", "path": "tasks-{seed}.jsonl"}
RL = {"steps": 5, "rl": {"environments": {"sums": ENVIRONMENT}, "group": 2}}
STUDY = {
    "base.optimizer.schedule": {"cooldown": 0, "warmup_steps": 2},
    "base.stages": {"sft": {"steps": 7}, "rl": RL},
    "arms": {"muon": False, "toggle": {"stages.rl.rl.shaping": "toggle"}},
    "rungs": None,
    "seeds": 3,
}
UPDATE = {"step": 12, "loss": -1, "failed": 0, "entropy": 0.5, "clipped_share": 0, "logprob_gap": 0}
PIXEL = "data:image/png;base64,AAAA"
PARTS = [
    {"type": "text", "text": "<script>\ud800"},
    {"type": "image_url", "image_url": {"url": PIXEL}},
    {"type": "image_url", "image_url": {"url": 'data:image/png;base64,"><b>'}},
]
CALL = {"function": {"name": "add", "arguments": "{}"}}
MESSAGES = [{"role": "user", "content": PARTS}, {"role": "assistant", "tool_calls": [CALL]}]
EPISODE = {"environment": "<i>", "status": "done", "error": None, "reward": 1, "messages": MESSAGES}


def evaluations(config):
    """Seeds differ far more than arms do, so only a paired interval can see the gap."""
    short, seed = "shaping" in config.stages["rl"].rl, config.seed
    after = 0.3 + 0.2 * seed + short * (0.02 + 0.001 * seed), 50 - short * (20 + seed)
    for step, (accuracy, length) in {7: (0.1, 40), 12: after}.items():
        scores = {"accuracy": accuracy, "reward": accuracy, "reward_sums": accuracy}
        scores |= {"length": length, "failed": 0, "loss": 2 + short}
        yield {"step": step} | {f"eval_{name}": value for name, value in scores.items()}


@pytest.fixture(autouse=True)
def task_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        tasks = (json.dumps({"prompt": prompt, "answer": 2}) for prompt in ("1+1", "3-1"))
        (tmp_path / f"tasks-{seed}.jsonl").write_text("\n".join(tasks))


@pytest.fixture
def rl_lab(lab):
    train = lab.train

    def with_evaluations(run):
        code, config = train(run), load_run_config(trainer.config_file(run))
        if "rl" in config.stages:
            rows = (json.dumps(row) + "\n" for row in evaluations(config))
            RunFolder(run).metrics_file.write_text("".join(rows) + json.dumps(UPDATE) + "\n")
            RunFolder(run).write_transcripts(12, [EPISODE])
        return code

    lab.train = with_evaluations
    return lab


def test_the_verdict_is_paired_accuracy_and_length(rl_lab):
    outcome = rl_lab.run(**STUDY)
    assert {tuple(run.stage_steps().values()) for run in rl_lab.started} == {(7, 5)}
    assert sum(run.train.fork is not None for run in rl_lab.started) == 3
    for run in rl_lab.started:
        assert run.stage_configs()["rl"].rl.environments["sums"].path == f"tasks-{run.seed}.jsonl"

    verdict = rl_lab.read("verdict.json")
    assert not verdict["verdicts"] and not verdict["warnings"]
    assert not verdict["fairness"]["findings"]
    plain, toggle = verdict["standings"]
    assert not plain["differences"] and plain["gains"]["accuracy"]["value"] == pytest.approx(0.4)
    expected = stats.ttest_1samp([0.02, 0.021, 0.022], 0).confidence_interval()
    gap = toggle["differences"]["accuracy"]
    assert (gap["low"], gap["high"]) == pytest.approx(expected)
    assert "+2.1 points (+1.9 to +2.3), better" in outcome.summary()
    assert "tokens -21.0 (-23.5 to -18.5), shorter" in outcome.summary()
    last = rl_lab.table()[-1]
    assert (last["length"], last["before_length"], last["before_reward_sums"]) == (
        "28",
        "40",
        "0.1",
    )


def test_other_answers_in_the_tasks_make_other_runs(rl_lab, tmp_path):
    study, started = STUDY | {"seeds": 1}, []
    for answer in "2", "2", "3":
        (file := tmp_path / "tasks-0.jsonl").write_text(file.read_text().replace("2", answer))
        rl_lab.run(**study)
        started.append(len(rl_lab.started))
    assert started == [2, 0, 2]


def test_the_pages_chart_rl_and_keep_transcripts_as_text(rl_lab, monkeypatch):
    drawn = {}

    def chart(axes, name, caption, entries=()):
        drawn[name] = axes
        return Chart(name, caption, "<svg></svg>", b"")

    monkeypatch.setattr(style, "chart", chart)
    rl_lab.run(**STUDY)
    report = build_report(rl_lab.out)
    assert re.fullmatch("toggle .*more accurate.*shorter.* adamw.", report.headline)
    assert "loss_vs_compute" not in drawn
    assert [list(line.get_ydata()) for line in drawn["length"].lines] == [[40, 50], [40, 29]]
    path = drawn["accuracy_vs_length"].lines[0].get_xydata()
    assert path.ravel() == pytest.approx([40, 0.1, 50, 0.5])

    drawn.clear()
    of_a_run = build_report(rl_lab.out / rl_lab.table()[0]["run"])
    assert drawn.keys() >= {
        "accuracy",
        "reward",
        "length",
        "entropy",
        "clipped_share",
        "logprob_gap",
    }
    assert drawn["loss"].dataLim.ymin == 2
    for page in (report.path.read_text(), of_a_run.path.read_text()):
        assert all(text in page for text in ("&lt;script&gt;", "&lt;i&gt;", "add({})", "[image]"))
        assert f'<img src="{PIXEL}"' in page and "<script>" not in page and '"><b>' not in page


def test_the_plan_counts_sampling_and_the_engine(lab):
    study = lab.study(**STUDY, **{"stages.rl.rl": {"eval_tasks": 10, "survey": 4, "slots": 3}})
    cost = plan_study(study, lab.out)
    size = plan(Design(study).points["adamw", "32x2"].config)
    row = 16 * size.flops_per_token / 3
    assert size.sampling_flops == pytest.approx((5 * 2 + 2 * 10) * row)
    assert cost.sampling_flops == pytest.approx(6 * size.sampling_flops + 3 * 4 * 2 * row)
    keys_and_values = 2 * 2 * (2 * 16) * 2  # of two layers, in bfloat16
    assert (size.engine.weights, size.engine.slots) == (
        2 * size.params_total,
        3 * 16 * keys_and_values,
    )
    assert f"{cost.sampling_flops:.2e}" in cost.summary() and "at most" in size.summary()


def test_an_arm_without_rl_is_named_and_one_seed_gives_no_interval(rl_lab):
    outcome = rl_lab.run(**STUDY | {"arms.sft.stages.rl": False, "seeds": 1})
    assert [each["arm"] for each in outcome.to_raw()["standings"]] == ["adamw", "toggle"]
    assert "+2.0 points, cannot tell" in outcome.summary()
    assert "sft at 32x2, seed 0" in outcome.to_raw()["warnings"][0]


def test_each_seed_starts_from_its_own_checkpoint(rl_lab, tmp_path):
    study = STUDY | {"init": str(tmp_path / "start-{seed}")}
    for seed in range(3):
        with pytest.raises(UserError, match=f"init: .*start-{seed} .*checkpoint"):
            plan_study(rl_lab.study(**study), rl_lab.out)
        (tmp_path / f"start-{seed}" / "checkpoints" / "1").mkdir(parents=True)
    rl_lab.run(**study)
    assert [run.init[-1] for run in rl_lab.started] == [str(run.seed) for run in rl_lab.started]


def test_another_evaluation_is_flagged_and_tuning_is_refused(lab):
    cost = plan_study(lab.study(**STUDY, **{"arms.toggle.stages.rl.rl.eval_tasks": 3}), lab.out)
    assert [finding.kind for finding in cost.findings] == ["different_tasks"]
    with pytest.raises(UserError, match=r"`tuning`.*`grid`"):
        plan_study(lab.study(**STUDY, tuning={"rates": [0.1, 0.2]}), lab.out)


def test_seeds_that_are_not_shared_get_welchs_interval():
    own, other = {0: 1.0, 1: 2.5, 2: 3.0}, {5: 0.0, 6: 0.2}
    expected = stats.ttest_ind([*own.values()], [*other.values()], equal_var=False)
    gap = difference(own, other)
    assert (gap.low, gap.high) == pytest.approx(expected.confidence_interval())


def test_seeds_that_differ_by_the_same_count_decide_nothing():
    gap = difference({0: 8 / 364, 1: 101 / 364}, {0: 7 / 364, 1: 100 / 364})
    assert (gap.low, gap.high, gap.sign) == (None, None, 0)


def test_a_base_keeps_its_stages_steps_over_the_total_that_it_inherits(lab, tmp_path):
    (base := tmp_path / "staged.yaml").write_text("extends: tiny\nstages: {a.steps: 3, b.steps: 4}")
    assert _load_base(lab.study(**{"base": str(base)})).stage_steps() == {"a": 3, "b": 4}
