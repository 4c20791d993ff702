"""Tasks of lm-evaluation-harness give on the JAX model what they give on its export."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from kimijax.config.loading import to_yaml
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import Scorer
from kimijax.export import export_model, score_model
from kimijax.train import RunFolder, eval_sets, load_run_config, train

lm_eval = pytest.importorskip("lm_eval")

TASKS = {
    "quiz": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}} ",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
    },
    "cloze": {"output_type": "loglikelihood", "doc_to_text": "start", "doc_to_target": "word"},
    "tables": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "finish": {
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": "word",
        "generation_kwargs": {"until": [" i", "e"], "max_gen_toks": 12},
    },
}
SETS = {name: {"task": f"tasks/{name}.yaml"} for name in TASKS}
SETS["quiz"] |= {"num_fewshot": 2, "limit": 9}


def write_tasks(folder):
    """The examples lie beside the tasks, and not in the working directory."""
    (folder := folder / "tasks").mkdir()
    examples = [
        {
            "question": f"{n} times 3 is",
            "choices": [f"{3 * n}.", f"{n}.", f"{100 + n}."],
            "start": f"{n} times 3 is {3 * n}.\n{n + 1} " + "times"[: 1 + n % 3],
            "word": ["im", "m", "x"][n % 3],
            "text": f"{n} times é is {n}.\n" * (1 + n % 5),
        }
        for n in range(12)
    ]
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    files = {"data_files": {"test": "examples.jsonl"}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(to_yaml({"task": name, **shared, **task}))


@pytest.fixture(autouse=True)
def with_tasks(tmp_path, monkeypatch):
    write_tasks(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture
def config(small_file):
    return load_run_config(small_file, {"data.eval": SETS})


def scored(config, run, out):
    train(config, shutil.copytree(run.path, out))
    stored = RunFolder(out).scores()
    return {name: stored[each.fingerprint] for name, each in eval_sets(config).items()}


@pytest.mark.slow
def test_scores_and_answers_are_those_of_the_harness_on_an_export(config, small_run, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from kimijax.evaluate.lm_eval_model import HarnessModel

    found = scored(config, small_run, "run")
    export_model("run", "export", verified=False)
    reference = HFLM(
        "export", device="cpu", max_length=32, trust_remote_code=True, logits_cache=False
    )
    ours = HarnessModel(Scorer(small_run.model(), small_run.tokenizer(), batch_size=8, seq_len=32))
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    monkeypatch.chdir("tasks")
    for name, settings in SETS.items():
        options = {key: value for key, value in settings.items() if key != "task"}
        results = lm_eval.simple_evaluate(
            reference, tasks=[f"{name}.yaml"], task_manager=manager, bootstrap_iters=0, **options
        )
        wanted = {key: results["results"][name][f"{key},none"] for key in found[name]}
        assert found[name] == pytest.approx(wanted, rel=1e-4)

        kind = TASKS[name]["output_type"].replace("multiple_choice", "loglikelihood")
        for sample in results["samples"][name]:
            requests = [Instance(kind, {}, asked, 0) for asked in sample["arguments"]]
            for own, (theirs,) in zip(getattr(ours, kind)(requests), sample["resps"], strict=True):
                assert own == (theirs if name == "finish" else pytest.approx(theirs, rel=1e-4))
    assert 0 < found["finish"]["exact_match"] < 1 and 0 < found["cloze"]["acc"] < 1


def test_tasks_are_in_the_last_row_alone(config):
    train(config.override({"train.steps": 40}), "run")
    first, last = (row for row in RunFolder("run").metrics() if "eval_loss" in row)
    assert eval_sets(config)["cloze"].metrics == {"perplexity": False, "acc": True}
    assert list(eval_sets(config)["quiz"].metrics) == ["acc", "acc_norm"]
    for name, each in eval_sets(config).items():
        stored = RunFolder("run").scores()[each.fingerprint]
        assert stored == {key: last[f"{name}_{key}"] for key in each.metrics}
        assert not each.is_text and not any(key.startswith(name) for key in first)


@pytest.mark.slow
@pytest.mark.four_devices
def test_scores_do_not_depend_on_the_mesh(config):
    config = config.override({"train.steps": 60, "mesh.data": 1})
    train(config.override({"data.eval": None}), "run")
    alone = scored(config, RunFolder("run"), "alone")
    split = config.override({"mesh": {"data": 1, "fsdp": 2, "context": 2}})
    for name, scores in scored(split, RunFolder("run"), "split").items():
        assert scores == pytest.approx(alone[name], rel=1e-4)


def test_a_fingerprint_follows_what_is_asked_and_not_where_it_lies(config):
    def quiz(**changes):
        only = config.override({"data.eval": None})
        return eval_sets(only.override({"data.eval.quiz": SETS["quiz"] | changes}))["quiz"]

    shutil.copytree("tasks", "moved")
    first = quiz()
    assert quiz(task="moved/quiz.yaml").fingerprint == first.fingerprint
    assert len({each.contents for each in (first, quiz(limit=3), quiz(num_fewshot=0))}) == 3
    examples = Path("tasks/examples.jsonl")
    examples.write_text(examples.read_text().replace("times", "by"))
    assert quiz().fingerprint != first.fingerprint


@pytest.mark.slow
def test_a_group_gives_its_pooled_metrics_or_else_those_of_its_tasks(config):
    def metrics(**settings):
        group = {"group": "both", "task": ["quiz", "cloze"], **settings}
        Path("tasks/both.yaml").write_text(to_yaml(group))
        sets = eval_sets(config.override({"data.eval.both": "tasks/both.yaml"}))
        return set(sets["both"].metrics)

    shutil.copy("tasks/examples.jsonl", ".")
    assert metrics(aggregate_metric_list=[{"metric": "acc"}]) == {"acc"}
    assert metrics() == {"quiz_acc", "quiz_acc_norm", "cloze_perplexity", "cloze_acc"}
    with pytest.raises(UserError, match="'hellaswag'"):
        eval_sets(config.override({"data.eval.typo": {"task": "hellaswagg"}}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.eval.quiz.task": "absent.yaml"}, "data.eval.quiz: absent.yaml"),
        ({"data.eval.quiz.task": "tasks/broken.yaml"}, "tasks/broken.yaml.*answer"),
        ({"data.eval.quiz.generation_kwargs.until": "."}, "quiz.*generation_kwargs"),
        ({"data.eval.finish.generation_kwargs.max_gen_toks": 32}, "train.seq_len.*max_gen_toks"),
        ({"data.eval.finish.generation_kwargs.num_beams": 2}, "num_beams"),
        ({"data.sources": "tasks/*.jsonl"}, "examples.jsonl.*training"),
    ],
)
def test_a_bad_task_is_refused_before_training(config, changes, message):
    broken = Path("tasks/quiz.yaml").read_text().replace("{{question}}", "{{answer}}")
    Path("tasks/broken.yaml").write_text(broken)
    with pytest.raises(UserError, match=message):
        train(config.override(changes), "run")
    assert not Path("run").exists()


def test_the_missing_package_is_named(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.evaluator", None)
    with pytest.raises(UserError, match=r"pip install '.\[lm-eval\]'"):
        eval_sets(config)


def test_opening_a_run_never_loads_its_tasks(config, small_run):
    Path("tasks/hook.py").write_text("open('ran', 'w').close()\ndef same(docs): return docs\n")
    with Path("tasks/quiz.yaml").open("a") as task:
        task.write("process_docs: !function hook.same\n")
    folder = RunFolder(shutil.copytree(small_run.path, "run"))
    folder.write_setup(folder.config().override({"data.eval": SETS}), None)
    score_model("run")
    train(config.override({"data.eval": None, "init": "run", "train.steps": 2}), "next")
    assert folder.config().data.eval and not Path("ran").exists()
    eval_sets(config)
    assert Path("ran").exists()


def test_a_module_that_a_tasks_function_imports_is_part_of_the_task(config, monkeypatch):
    def seen(credit):
        Path("tasks/credit.py").write_text(f"CREDIT = {credit}")
        return eval_sets(config)["quiz"].fingerprint, sys.modules["credit"].CREDIT

    monkeypatch.syspath_prepend(Path("tasks").resolve())
    hook = "from credit import CREDIT\ndef grade(doc, results): return {'acc': CREDIT}\n"
    Path("tasks/grading.py").write_text(hook)
    with Path("tasks/quiz.yaml").open("a") as task:
        task.write("process_results: !function grading.grade\n")
    (one, first), (other, second) = seen(1), seen(0.5)
    assert one != other and (first, second) == (1, 0.5)
