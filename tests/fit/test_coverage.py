import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_intervals_cover_the_truth_in_2000_studies():
    script = Path(__file__).parents[2] / "experiments/coverage/run.py"
    output = subprocess.check_output(
        [sys.executable, script, "main"], env={**os.environ, "OPENBLAS_NUM_THREADS": "1"}, text=True
    )
    rows = map(json.loads, output.splitlines())
    covered = {(row["world"], row["seeds"]): row["multiplier"] for row in rows}
    for seeds in (1, 3):
        assert 0.92 <= covered["known gain", seeds] <= 0.98
        assert 1 - covered["no gain", seeds] <= 0.07
