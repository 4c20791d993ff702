import json
import logging

import pytest

from kimijax.sweeps.cost import StudyProgress
from kimijax.sweeps.grid import Design
from kimijax.sweeps.state import StudyState


@pytest.mark.parametrize("terminal", [False, True])
def test_time_left_comes_from_the_running_job(lab, terminal, monkeypatch, caplog, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1" * terminal)
    monkeypatch.setenv("COLUMNS", "120")
    caplog.set_level(logging.INFO, "kimijax")
    state = StudyState(Design(lab.study(**{"rungs": [16], "arms.muon": False})), lab.out)
    [run] = state.runs
    a_step_a_second = {"step": run.steps - 42, "flops_per_second": run.point.flops_per_step}
    state.path(run).mkdir(parents=True)
    (state.path(run) / "metrics.jsonl").write_text(json.dumps(a_step_a_second) + "\n")

    progress = StudyProgress(state, lab)
    with progress.bar:
        progress.started(run)
        lab.clock.sleep(60)
        progress.update()
    shown = capsys.readouterr().err if terminal else caplog.text
    assert "0 of 1" in shown and "42 s" in shown
