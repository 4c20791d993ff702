import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kimijax.export import export_model
from kimijax.export.expectation import expectation
from kimijax.storage.files import to_json
from tests.export import zoo


@pytest.fixture(scope="session")
def pytorch(tmp_path_factory):
    """Calls a function of in_pytorch.py, in one process that all tests share."""
    home = tmp_path_factory.mktemp("hugging-face")
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("in_pytorch.py")],
        env=os.environ | {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def call(*request):
            print(to_json(request), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["value"]

        yield call


@dataclasses.dataclass
class Case:
    """A random model, its run folder and its export."""

    root: Path
    config: object
    weights: dict | None = None

    def __post_init__(self):
        self.run, self.folder = self.root / "run", self.root / "exported"
        self.weights = self.weights or zoo.random_weights(self.config)
        self.model = zoo.save_run(self.run, self.config, self.weights)
        self.exported = export_model(self.run, self.folder, verified=False)

    @functools.cached_property
    def expected(self):
        np.savez(self.root / "expected.npz", **expectation(self.model))
        return self.root / "expected.npz"


@pytest.fixture(scope="session")
def make_case(tmp_path_factory):
    return lambda config, weights=None: Case(tmp_path_factory.mktemp("case"), config, weights)


@pytest.fixture(scope="session")
def case(make_case):
    return functools.cache(lambda name: make_case(zoo.model_config(zoo.CASES[name])))


@pytest.fixture(scope="session")
def assert_parity(pytorch):
    def compare(case, folder=None):
        result = pytorch("check", folder or case.folder, case.expected)
        assert result["unloaded"] == []
        assert result["logit_error"] < 1e-4
        assert result.get("decoding_error", 0) < 1e-4
        assert result["wrong_routings"] == 0
        return result

    return compare


@pytest.fixture(scope="session")
def published():
    path = Path(__file__).parents[3] / "shared/reference/published-models.json"
    if not path.exists():
        pytest.skip("../shared is not beside the repository")
    return zoo.read_json(path)["models"]


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "kimijax", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run
