import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def simulate():
    """The simulator of the coverage experiment."""
    path = ROOT / "experiments/coverage/simulate.py"
    spec = importlib.util.spec_from_file_location("coverage_simulate", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def published():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("the published results in ../shared/data are absent")
    return folder
