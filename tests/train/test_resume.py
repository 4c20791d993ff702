"""The command line, killed for real."""

import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from kimijax.train import RunFolder, loggers


def start(config_file, out, *settings, **environment):
    options = [part for setting in settings for part in ("--set", setting)]
    command = [sys.executable, "-m", "kimijax", "train", config_file, "--out", out, *options]
    return subprocess.Popen(command, env=os.environ | environment)


def kill_when(process, condition, number):
    while process.poll() is None and not condition():
        time.sleep(0.001)
    process.send_signal(number)
    return process.wait()


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_bit_for_bit_the_same(
    config_file, finished, history, tmp_path
):
    folder = RunFolder(tmp_path)

    def reached(step):
        return lambda: any(row["step"] >= step for row in folder.metrics())

    def saving():
        return folder.checkpoint_steps() and any(folder.checkpoints.glob("*tmp*"))

    assert kill_when(start(config_file, tmp_path), reached(2), signal.SIGTERM) == 130
    assert folder.checkpoint_steps()[-1] == folder.metrics()[-1]["step"]
    assert kill_when(start(config_file, tmp_path), saving, signal.SIGKILL) == -signal.SIGKILL
    assert kill_when(start(config_file, tmp_path), reached(23), signal.SIGALRM) == -signal.SIGALRM
    with folder.metrics_file.open("a") as file:
        file.write('{"step": 99, "lo')
    assert start(config_file, tmp_path, "train.checkpoint_every=7").wait() == 0
    assert history(tmp_path) == history(finished.path)
    assert [path.name for path in folder.checkpoints.iterdir()] == ["40"]


@pytest.mark.exhaustive
def test_a_run_moves_from_four_devices_to_two_and_to_one(config_file, finished, tmp_path):
    folder = RunFolder(tmp_path)
    for devices, mesh, step in [("4", "{fsdp: 2, expert: 2}", 3), ("2", "{tensor: 2}", 9)]:
        process = start(config_file, tmp_path, f"mesh={mesh}", JAX_NUM_CPU_DEVICES=devices)
        kill_when(process, lambda step=step: len(folder.metrics()) >= step, signal.SIGINT)
        assert folder.record().device.startswith(devices)
    assert start(config_file, tmp_path).wait() == 0
    assert folder.record().loss == pytest.approx(finished.record().loss, rel=0.01)


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_offline(config, config_file, tmp_path):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    process = start(config_file, tmp_path, "train.trackers=[wandb]", "train.steps=3", **offline)
    assert process.wait() == 0
    log = next(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert b"eval_loss" in log.read_bytes()
    resumed = loggers.weights_and_biases(RunFolder(tmp_path), tmp_path, config)
    with mock.patch("wandb.init") as init, resumed:
        assert init.call_args.kwargs["id"] == log.stem.removeprefix("run-")
