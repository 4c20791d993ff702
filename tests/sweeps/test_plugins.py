import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from kimijax.sweeps import next_commands
from kimijax.sweeps.arms import without_unused_plugins
from kimijax.sweeps.runs import Run
from kimijax.train import load_run_config

PLUGIN = str(Path(__file__).parents[2] / "configs/ideas/sliding_window.py")


def test_a_plugin_stays_needed_after_the_user_imports_it_too():
    config = load_run_config("tiny", {"plugins": [PLUGIN], "model.pattern": ["sliding_window"]})
    runpy.run_path(PLUGIN)
    assert without_unused_plugins(config.override({})).plugins == config.plugins
    assert (
        without_unused_plugins(load_run_config("tiny", {"plugins": config.plugins})).plugins == ()
    )


def test_a_setting_may_be_named_like_a_method_of_dict():
    config = load_run_config("tiny", {"data.task": {"kind": "recall", "keys": 64}})
    assert without_unused_plugins(config) == config


MIXER = """
from helper import SCALE
from kimijax.layers import GQAConfig

class Scaled(GQAConfig):
    kind: str = "scaled"
"""


@pytest.fixture
def named(lab, tmp_path):
    """The settings of a study with a plugin and starting weights, and a way to change those."""

    def write(scale=1, weights="a"):
        (tmp_path / "helper.py").write_text(f"SCALE = {scale}")
        (tmp_path / "start/checkpoints/1/weights").mkdir(parents=True, exist_ok=True)
        (tmp_path / "start/checkpoints/1/weights/manifest.ocdbt").write_text(weights)
        return {
            "rungs": [16],
            "plugins": [str(tmp_path / "mixer.py")],
            "arms.own.model.mixers.gqa.kind": "scaled",
            "arms.muon.init": str(tmp_path / "start"),
        }

    (tmp_path / "mixer.py").write_text(MIXER)
    return write


def trained(lab, settings):
    assert not lab.run(**settings).failures
    return sorted("init" if c.init else c.model.mixers["gqa"].kind for c in lab.started)


def test_a_change_to_a_module_or_to_weights_redoes_the_runs_that_have_it(lab, named, tmp_path):
    assert trained(lab, named()) == ["gqa", "init", "scaled"]
    assert trained(lab, named(scale=2)) == ["scaled"]
    assert trained(lab, named(weights="b")) == ["init"]
    assert trained(lab, settings := named()) == []
    (tmp_path / "start").rename(tmp_path / "moved")
    assert trained(lab, settings) == []
    assert trained(lab, settings | {"arms.muon.init": str(tmp_path / "moved")}) == []


def test_runs_of_the_first_release_keep_their_names(lab, named, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(Run, "inputs", {})
        trained(lab, named())
    table = lab.table()
    assert trained(lab, named()) == [] and lab.table() == table
    assert trained(lab, named(scale=2, weights="b")) == ["init", "scaled"]
    assert trained(lab, named()) == [] and lab.table() == table


def test_a_trainer_needs_only_the_studys_copy(lab, named, tmp_path):
    next_commands(lab.study(**named(scale=7)), lab.out)
    (tmp_path / "helper.py").unlink()
    [copy] = lab.out.glob("plugins/*/mixer.py")
    script = f"from kimijax.config.plugins import load_plugins; load_plugins([{str(copy)!r}])"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
    assert sum(str(copy) in file.read_text() for file in lab.out.glob("runs/*.yaml")) == 1
