"""Every limit is in the manual's table, and what passes one is refused before any work."""

import importlib
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kimijax
from kimijax.cli import app
from kimijax.errors import Limit, UserError
from kimijax.sweeps import load_study
from kimijax.train import load_run_config, train


def test_the_table_lists_every_limit():
    root = Path(kimijax.__file__).parent
    files = [file for file in root.rglob("*.py") if " = Limit(" in file.read_text()]
    names = (".".join(file.relative_to(root.parent).with_suffix("").parts) for file in files)
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    limits = {value.what: f"{value.most:,}" for value in values if isinstance(value, Limit)}
    table = (Path(__file__).parents[1] / "docs/reference/limits.md").read_text()
    assert dict(re.findall(r"(?m)^\| (.+?) \| ([\d,]+) \|", table)) == limits


@pytest.mark.parametrize(
    "key",
    [
        *("model.layers", "model.width", "model.moe.experts", "model.mixers.mla.heads"),
        *("model.vocab_size", "train.batch_size", "train.seq_len"),
    ],
)
def test_a_size_of_a_billion_is_refused_by_name(key):
    with pytest.raises(UserError, match=rf"{key.rpartition('.')[2]}.*1,000,000,000.*the limit on"):
        load_run_config("tiny", {key: 10**9})


def test_a_grid_of_a_million_points_is_refused():
    grid = {key: list(range(1, 101)) for key in ("a", "b", "c")}
    with pytest.raises(UserError, match="the limit on runs in a study"):
        load_study("smoke", {"grid": grid})


@pytest.mark.parametrize("changes", [{"model.width": 2**24}, {"train.seq_len": 2**24}], ids=str)
def test_a_step_that_no_memory_holds_is_refused_at_once(changes, tmp_path):
    config = load_run_config("tiny", {"data.task": "palindrome", "train.batch_size": 64} | changes)
    with pytest.raises(UserError, match=r"\d [GT]B .*train\.microbatches"):
        train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "command",
    [
        "ladder smoke --commands --cluster file.yaml",
        "plan tiny --out somewhere",
        "eval model --text-field body",
        "eval model --samples 3",
        "swarm --teach --model some",
    ],
)
def test_no_flag_is_accepted_and_ignored(command):
    error = CliRunner().invoke(app, command.split()).exception
    assert isinstance(error, UserError) and command.split()[-2] in str(error)
