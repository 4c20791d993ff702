"""Weights & Biases, with a stand-in for its server. test_resume.py has the real client, offline."""

import itertools
import shutil
from unittest import mock

import pytest

from kimijax.train import RunFolder, loggers


class Wandb:
    """Like W&B, it refuses the id of a deleted run for ever."""

    class Error(Exception):
        pass

    def __init__(self):
        self.started, self.deleted, self.clock = [], set(), itertools.count(100_000)

    def init(self, id, dir, **settings):
        now = next(self.clock)
        id = id or f"drawn{now}"
        (dir / f"wandb/run-20270101_{now}-{id}").mkdir(parents=True)
        if id in self.deleted:
            raise self.Error(f"run {id} was previously created and deleted")
        self.started.append(id)
        return mock.Mock()


@pytest.fixture
def wandb(monkeypatch):
    wandb = Wandb()
    monkeypatch.setattr(loggers, "_library", lambda name: wandb)
    return wandb


def test_a_run_keeps_its_id_until_one_side_is_deleted(wandb, config, tmp_path):
    def start():
        with loggers.weights_and_biases(RunFolder(tmp_path / "run"), tmp_path / "run", config):
            return wandb.started[-1]

    first = start()
    assert start() == first
    shutil.rmtree(tmp_path / "run")
    second = start()
    assert second != first
    wandb.deleted.add(second)
    assert start() == start() not in (first, second)
