import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from kimijax.cli.fit import fit
from tests.fit.tables import surface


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
    return [(n, 6 * n * n * r, surface(n, n * r)) for n in sizes for r in ratios]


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
    outcome = kimijax_fit("params,flops,loss", sized([20]), "--law", "power", "--json")
    plain = json.loads(outcome.stdout)["law"]["without_floor"]
    assert plain["E"] == 0 and f"{plain['alpha']:.6g}" in outcome.stderr


def test_verdicts_and_left_out_rows(kimijax_fit):
    rows = [*ARMS, ("New", 1, 1e17, "nan")]
    outcome = kimijax_fit("arm,seed,flops,loss", rows, "--baseline", "BASE", "--json")
    raw = json.loads(outcome.stdout)
    verdict = raw["verdicts"]["new"]
    assert [verdict[key] for key in ("multiplier", "low", "high")] == pytest.approx([1.3] * 3, 1e-3)
    assert raw["left_out"] == ["line 12 (new): its loss is nan"]
    assert verdict["outcome"] == "better" and verdict["sentence"] in outcome.stderr


def test_each_arm_gets_its_own_law_or_a_reason(kimijax_fit):
    outcome = kimijax_fit("arm,seed,flops,loss", [*ARMS, ("lone", 0, 1e17, 4)], "--json")
    raw = json.loads(outcome.stdout)
    assert {arm: law["alpha"] for arm, law in raw["laws"].items()} == pytest.approx(
        {"base": 0.094, "new": 0.094}, rel=1e-4
    )
    assert "lone" in raw["warnings"][0]


def test_one_prediction(kimijax_fit):
    options = "--predict", "params=13B,tokens=5e12", "--json"
    outcome = kimijax_fit("params,flops,loss", sized([5, 20, 80]), *options)
    raw = json.loads(outcome.stdout)
    [made] = raw["predictions"]
    assert made == raw["prediction"] and (made["params"], made["tokens"]) == (13e9, 5e12)
    assert made["loss"] == pytest.approx(surface(13e9, 5e12), rel=1e-4)
    assert made["low"] < made["loss"] < made["high"]
    assert f"{made['loss']:.4f}" in outcome.stderr


@pytest.mark.parametrize("options", [(), ("--baseline", "base")])
def test_predictions_for_each_arm(kimijax_fit, options):
    targets = "--predict", "flops=1e21", "--predict", "flops=1e22"
    raw = json.loads(kimijax_fit("arm,seed,flops,loss", ARMS, *options, *targets, "--json").stdout)
    assert "prediction" not in raw
    assert {(each["arm"], each["flops"]): each["loss"] for each in raw["predictions"]} == (
        pytest.approx(
            {
                (arm, flops): 1.6 + 95 * (gain * flops) ** -0.094
                for arm, gain in {"base": 1, "new": 1.3}.items()
                for flops in (1e21, 1e22)
            },
            rel=1e-3,
        )
    )


def test_a_power_law_follows_the_best_sizes_of_a_grid(kimijax_fit):
    rows = [
        (share * flops**0.5, flops, 1.6 + 95 * flops**-0.094 + 0.1 * np.log(10 * share) ** 2)
        for flops in np.geomspace(1e17, 1e20, 5)
        for share in (0.025, 0.05, 0.1, 0.2)
    ]
    raw = json.loads(kimijax_fit("params,flops,loss", rows, "--law", "power", "--json").stdout)
    assert (raw["law"]["E"], raw["law"]["alpha"]) == pytest.approx((1.6, 0.094), rel=1e-3)
    assert (raw["rows_used"], len(raw["left_out"])) == (5, 15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--predict params=1B", "--predict params=1B:"),
        ("--predict flops=many", "--predict flops=many:"),
        ("--predict flops=1e20,flops=1e21", "--predict flops=1e20,flops=1e21:"),
        ("--predict params=1B,tokens=1T", "params and tokens"),
        ("--baseline base --least-squares", "--least-squares"),
        ("--law isoflop --floor 1", "--floor"),
        ("--baseline base --where flops=1e17 --floor 1", "--floor"),
        ("--baseline base --where flops=1e17 --predict flops=1e20", "one size"),
        ("--ignore seed", "--column seed="),
        ("--best-of lr", "'lr'"),
    ],
)
def test_no_option_is_ignored(kimijax_fit, options, message):
    assert message in str(kimijax_fit("arm,seed,flops,loss", ARMS, *options.split()).exception)


def test_a_terminal_gets_a_progress_bar(kimijax_fit, monkeypatch):
    assert "Fitting" not in kimijax_fit("arm,seed,flops,loss", ARMS).stderr
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    outcome = kimijax_fit("arm,seed,flops,loss", ARMS, "--json")
    assert "new: Fitting a law to 5 runs" in outcome.stderr
    assert set(json.loads(outcome.stdout)["laws"]) == {"base", "new"}
