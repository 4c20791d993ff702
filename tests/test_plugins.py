"""A plugin and the modules beside it."""

import contextlib
import pickle
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax.config.plugins import Plugin, load_plugins
from kimijax.errors import UserError
from kimijax.train import load_run_config

PLUGIN = """
import random
import helper
from kimijax.optim import ScheduleConfig

class Told(ScheduleConfig):
    kind: str = "told"

    def remaining(self, step, steps):
        from parts.deep import OFFSET
        return helper.VALUE + OFFSET + random.uniform(0, 0)
"""


def write(folder, value, **changes):
    files = {
        "plugin.py": PLUGIN,
        "helper.py": f"VALUE = {value}",
        "parts/deep.py": "from . import deeper\nOFFSET = deeper.OFFSET",
        "parts/deeper/__init__.py": "OFFSET = 100",
        "random.py": "raise SystemExit",
        "unused.py": "",
    }
    for name, text in (files | changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "plugin.py"


def loaded(plugin):
    return load_run_config("tiny", {"plugins": [str(plugin)], "optimizer.schedule": "told"})


def told(config):
    return config.override({}).optimizer.schedule.remaining(0, 1)


def test_each_plugin_gets_the_modules_beside_it(tmp_path):
    one, other = (loaded(write(tmp_path / name, value)) for name, value in (("a", 1), ("b", 2)))
    assert (told(one), told(other), told(one)) == (101, 102, 101)
    assert one.identity() == other.identity() and one.inputs != other.inputs
    assert pickle.loads(pickle.dumps(one.optimizer.schedule)).remaining(0, 1) == 101


def test_an_edit_takes_effect_within_a_process_and_so_does_its_undoing(tmp_path):
    assert [told(loaded(write(tmp_path, value))) for value in (3, 4, 3)] == [103, 104, 103]


def test_only_what_is_imported_counts_and_is_copied(tmp_path):
    plugin = Plugin.read(write(tmp_path / "mine", 5))
    assert sorted(plugin.modules) == ["helper.py", "parts/deep.py", "parts/deeper/__init__.py"]
    copy = tmp_path / plugin.copy_to(tmp_path, "copy")
    shutil.rmtree(tmp_path / "mine")
    assert Plugin.read(copy).digest == plugin.digest and told(loaded(copy)) == 105


def test_a_plugin_may_be_named_after_the_library_that_it_wraps(tmp_path):
    (tmp_path / "optax.py").write_text("import optax\noptax.adam")
    assert not load_run_config("tiny", {"plugins": [str(tmp_path / "optax.py")]}).inputs


def test_a_fault_in_a_module_is_named_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"helper\.py, line 2: ZeroDivisionError"):
        loaded(write(tmp_path, "1\n1 / 0"))
    assert told(loaded(write(tmp_path, 6))) == 106


@given(
    st.binary() | st.lists(st.sampled_from(["from ", "import ", ".", "a", "*", "\n"])).map("".join)
)
def test_any_bytes_give_a_plugin_or_a_message(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "any.py"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    with contextlib.suppress(UserError):
        load_plugins([file])
        assert Plugin.read(file).digest
