import runpy
from pathlib import Path

from kimijax.sweeps.plugins import without_unused_plugins
from kimijax.train import load_run_config

CONFIGS = Path(__file__).parents[2] / "configs"


def test_a_plugin_stays_needed_after_the_user_imports_it_too():
    config = load_run_config(CONFIGS / "short_conv.yaml")
    runpy.run_path(str(CONFIGS / "short_conv.py"))
    assert without_unused_plugins(config.override({})).plugins == config.plugins
    assert (
        without_unused_plugins(load_run_config("tiny", {"plugins": config.plugins})).plugins == ()
    )
