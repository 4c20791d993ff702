import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from kimijax.cli.fit import fit


@pytest.fixture
def kimijax_fit(tmp_path):
    app = typer.Typer()
    app.command()(fit)

    def invoke(header, rows, *options):
        path = tmp_path / "results.csv"
        path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
        return CliRunner().invoke(app, [str(path), *options])

    return invoke


def sized(ratios):
    sizes = np.geomspace(1e7, 1e9, 6)
    return [
        (n, 6 * n * n * r, 1.8 + 480 / n**0.34 + 2100 / (n * r) ** 0.37)
        for n in sizes
        for r in ratios
    ]


ARMS = [
    (arm, 0, flops, 1.6 + 95 * (gain * flops) ** -0.094)
    for arm, gain in {"base": 1, "new": 1.3}.items()
    for flops in np.geomspace(1e17, 1e20, 5)
]


def test_law_from_params_and_flops(kimijax_fit):
    law = json.loads(kimijax_fit("params,flops,loss", sized([5, 20, 80]), "--json").stdout)["law"]
    expected = {"E": 1.8, "A": 480, "B": 2100, "alpha": 0.34, "beta": 0.37}
    assert {name: law[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_one_token_ratio_is_refused_with_a_way_on(kimijax_fit):
    refusal = kimijax_fit("params,flops,loss", sized([20]))
    assert "--law power" in str(refusal.exception)
    assert "With no floor" in kimijax_fit("params,flops,loss", sized([20]), "--law", "power").stdout


def test_verdicts_and_left_out_rows(kimijax_fit):
    rows = [*ARMS, ("New", 1, 1e17, "nan")]
    outcome = kimijax_fit("arm,seed,flops,loss", rows, "--baseline", "BASE", "--json")
    raw = json.loads(outcome.stdout)
    verdict = raw["verdicts"]["new"]
    assert [verdict[key] for key in ("multiplier", "low", "high")] == pytest.approx([1.3] * 3, 1e-3)
    assert raw["left_out"] == ["line 12 (New): its loss is nan"]
    assert "new is better than base" in outcome.stderr


def test_each_arm_gets_its_own_law_or_a_reason(kimijax_fit):
    outcome = kimijax_fit("arm,seed,flops,loss", [*ARMS, ("lone", 0, 1e17, 4)], "--json")
    raw = json.loads(outcome.stdout)
    assert {arm: law["alpha"] for arm, law in raw["laws"].items()} == pytest.approx(
        {"base": 0.094, "new": 0.094}, rel=1e-4
    )
    assert raw["warnings"][0].startswith("No law for lone")
