import runpy
from pathlib import Path

from kimijax.sweeps.plugins import without_unused_plugins
from kimijax.train import load_run_config

PLUGIN = str(Path(__file__).parents[2] / "configs/sliding_window.py")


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
