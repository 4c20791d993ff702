from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def published():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("the published results in ../shared/data are absent")
    return folder
