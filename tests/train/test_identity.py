"""Whatever decides a result is part of a run's identity."""

import dataclasses
import shutil
import sys

import pytest

from kimijax.errors import UserError
from kimijax.optim import ScheduleConfig
from kimijax.train import RunFolder, load_run_config, train

KIND = """
from kimijax.optim import ScheduleConfig

def share():
    return {}

class Held(ScheduleConfig):
    kind: str = "held"

    def remaining(self, step, steps):
        return share()
"""
SHORT = {"train.steps": 4, "optimizer.schedule.warmup_steps": 1}
HELD = SHORT | {"optimizer.schedule.kind": "held"}


@pytest.fixture(autouse=True)
def own_kinds(monkeypatch):
    monkeypatch.setattr(ScheduleConfig, "kinds", dict(ScheduleConfig.kinds))


@pytest.fixture
def with_helper(small_file, tmp_path):
    def load(value):
        (tmp_path / "helper.py").write_text(f"SHARE = {value}")
        return load_run_config(small_file, HELD | {"plugins": [str(tmp_path / "plugin.py")]})

    (tmp_path / "plugin.py").write_text("import helper" + KIND.format("helper.SHARE"))
    return load


def cell(source):
    exec(source, {"__name__": "__main__"})


def test_an_edit_to_a_plugins_module_makes_another_run(with_helper, tmp_path):
    first = train(config := with_helper(1.0), tmp_path / "run")
    (tmp_path / "helper.py").write_text("SHARE = 0.5")
    with pytest.raises(UserError, match=r"^plugins: .*\.py"):
        train(config, tmp_path / "run")
    with pytest.raises(UserError, match="plugins"):
        train(with_helper(0.5), tmp_path / "run")
    assert train(with_helper(0.5), tmp_path / "other").loss != first.loss
    assert train(with_helper(1.0), tmp_path / "run") == first

    (tmp_path / "helper.py").unlink()
    stored = RunFolder(tmp_path / "other").config(trust_plugins=True)
    assert stored.optimizer.schedule.remaining(0, 1) == 0.5


def test_a_run_of_the_first_release_is_kept_and_then_notices_edits(with_helper, tmp_path):
    first = train(with_helper(0.75), run := tmp_path / "run")
    (run / "plugins/0/plugin.py").rename(run / "plugins/0.py")
    shutil.rmtree(run / "plugins/0")
    for name in ("inputs.json", "checksums.json"):
        (run / name).unlink(missing_ok=True)
    settings = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(settings.replace("0/plugin.py", "0.py"))
    assert train(with_helper(0.75), run) == first
    with pytest.raises(UserError, match="plugins"):
        train(with_helper(0.25), run)


def test_a_kind_that_is_redefined_in_a_notebook_makes_another_run(small_file, tmp_path):
    cell(KIND.format(1.0))
    first = train(config := load_run_config(small_file, HELD), tmp_path)
    cell(KIND.format(0.5))
    with pytest.raises(UserError, match=r"schedule\.kind .*'held .*'held "):
        train(config, tmp_path)
    cell("# The same again, on other lines.\n" + KIND.format(1.0))
    assert train(config, tmp_path) == first


@pytest.mark.parametrize(
    ("setup", "use"),
    [
        ("RATE = {}", "RATE"),
        ("rates = dict(a=[{}])", "rates['a'][0]"),
        ("import numpy as np\nrates = np.array([{}])", "rates[0]"),
        ("class Layer:\n  @property\n  def rate(self): return {}", "Layer().rate"),
        ("import jax\n@jax.jit\ndef rate(): return {}", "rate()"),
        ("import functools\nrate = functools.partial(max, 0, {})", "rate()"),
        ("rate = (lambda x: lambda: x)({})", "rate()"),
    ],
)
def test_all_that_a_notebooks_kind_reaches_counts(small_file, setup, use):
    def inputs(value):
        cell(setup.format(value) + KIND.format(use))
        return load_run_config(small_file, HELD).inputs

    assert inputs(1.0) == inputs(1.0) != inputs(0.5)


def test_a_module_from_elsewhere_counts_too(small_file, tmp_path, monkeypatch):
    def inputs(text):
        (tmp_path / "lab/my_lab.py").write_text(text)
        monkeypatch.delitem(sys.modules, "my_lab", raising=False)
        return load_run_config(small_file, HELD | {"plugins": [str(tmp_path / "one.py")]}).inputs

    (tmp_path / "lab").mkdir()
    (tmp_path / "one.py").write_text(KIND.replace("return {}", "import my_lab; return my_lab.X"))
    monkeypatch.syspath_prepend(tmp_path / "lab")
    assert inputs("X = 1") == inputs("X = 1\nUNUSED = 2") != inputs("X = 0.5")


@pytest.fixture
def child(small_file, small_run, tmp_path):
    """Trains `child` from a folder, and gives its record."""
    shutil.copytree(small_run.path, tmp_path / "start")
    config = load_run_config(small_file, SHORT)
    return lambda init: train(config.override({"init": str(tmp_path / init)}), tmp_path / "child")


def test_starting_weights_count_by_content(child, small_file, tmp_path):
    first = child("start")
    (tmp_path / "start").rename(tmp_path / "moved")
    assert child("moved") == child("start") == first
    train(load_run_config(small_file, SHORT), tmp_path / "start")
    with pytest.raises(UserError, match=r"init .*'weights \w+'.*'weights \w+'"):
        child("start")


def test_a_run_resumes_though_its_init_has_trained_on(child, small_file, tmp_path):
    def interrupt(name):
        folder = RunFolder(tmp_path / name)
        folder.write_record(dataclasses.replace(folder.record(), status="running"))

    interrupt("start")
    first = child("start")
    train(load_run_config(small_file, SHORT), tmp_path / "later")
    shutil.copytree(tmp_path / "later/checkpoints/4", tmp_path / "start/checkpoints/300")
    interrupt("child")
    assert child("start").loss == first.loss
    with pytest.raises(UserError, match=r"init .*weights"):
        child("start")


def test_a_frozen_subagent_counts_by_content(small_file, tmp_path):
    def inputs(weights):
        (tmp_path / "model.safetensors").write_text(weights)
        swarm = {"kind": "swarm", "search": "wide", "subagents": {"model": str(tmp_path)}}
        return load_run_config(small_file, {"rl.environments.search": swarm}).inputs

    (tmp_path / "config.json").write_text("{}")
    assert inputs("one") == inputs("one") != inputs("other")


def test_weights_without_a_tokenizer_are_not_given_bytes(child, tmp_path):
    start = RunFolder(tmp_path / "start")
    config = start.config().override({"model.vocab_size": 300})
    shutil.rmtree(start.path / "tokenizer")
    start.write_setup(config, None)
    with pytest.raises(UserError, match=r"^init: .*data\.tokenizer "):
        child("start")
