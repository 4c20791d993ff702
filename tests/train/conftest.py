import pytest

from kimijax.config.loading import to_yaml
from kimijax.train import RunFolder, load_run_config, train


@pytest.fixture(scope="session")
def config_file(tmp_path_factory):
    """Every mechanism in two layers. The tests here share its one compiled step."""
    folder = tmp_path_factory.mktemp("setup")
    for number in range(60):
        lines = (f"{n} times {number} is {n * number}.\n" for n in range(40))
        (folder / f"{number}.txt").write_text("".join(lines))
    settings = {
        "extends": "tiny",
        "model": {"width": 32, "layers": 2, "pattern": ["kda", "mla"], "moe.balance_loss": 0.01},
        "optimizer": {"lr": 0.01, "threshold": 0.05, "schedule.warmup_steps": 2},
        "data.sources": str(folder / "*.txt"),
        "train": {"steps": 40, "batch_size": 4, "seq_len": 32, "eval_tokens": 256},
        "train.log_every": 1,
        "train.eval_every": 10,
        "train.checkpoint_every": 5,
    }
    (folder / "run.yaml").write_text(to_yaml(settings))
    return folder / "run.yaml"


@pytest.fixture(scope="session")
def config(config_file):
    return load_run_config(config_file)


@pytest.fixture(scope="session")
def finished(config, tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("finished"))
    train(config.override({"train.keep_steps": [16]}), folder.path)
    return folder


@pytest.fixture(scope="session")
def history():
    """A run's metrics without its timings."""

    def rows(path):
        kept = RunFolder(path).metrics()
        return [{k: v for k, v in row.items() if not k.endswith(("second", "mfu"))} for row in kept]

    return rows


@pytest.fixture(scope="session")
def small_file(config_file):
    """One plain layer, for tests that must compile steps of their own."""
    settings = {
        "extends": str(config_file),
        "model": {"width": 16, "layers": 1, "pattern": ["mla"], "moe": None, "residual": "plain"},
        "model.remat": "none",
        "optimizer": {"kind": "adamw", "lr": 0.003},
        "train": {"steps": 200, "batch_size": 8, "eval_every": 20, "checkpoint_every": 20},
    }
    config_file.with_name("small.yaml").write_text(to_yaml(settings))
    return config_file.with_name("small.yaml")


@pytest.fixture(scope="session")
def small_run(small_file, tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("small"))
    train(load_run_config(small_file), folder.path)
    return folder
