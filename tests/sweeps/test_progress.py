import json
import logging

import pytest

from kimijax.sweeps import progress
from kimijax.sweeps.grid import Design
from kimijax.sweeps.runs import Ledger


@pytest.mark.parametrize("terminal", [False, True])
def test_time_left_comes_from_the_running_job(lab, terminal, monkeypatch, caplog, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress.Console, "is_terminal", terminal)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REDRAWS", 0)
    monkeypatch.setattr(logging.getLogger("kimijax"), "propagate", True)
    caplog.set_level(logging.INFO, progress.__name__)
    ledger = Ledger(Design(lab.study(**{"rungs": [16], "arms.muon": False})), lab.out)
    [run] = ledger.runs
    a_step_a_second = {"step": run.steps - 42, "flops_per_second": run.cell.flops_per_step}
    ledger.path(run).mkdir(parents=True)
    (ledger.path(run) / "metrics.jsonl").write_text(json.dumps(a_step_a_second) + "\n")

    with progress.StudyProgress(ledger, lab) as display:
        display.started(run)
        display.update()
    shown = capsys.readouterr().err if terminal else caplog.text
    assert "0 of 1 runs done, about 42 s left" in shown
