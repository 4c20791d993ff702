"""What a search chooses, and what its uncertainty does to the verdict."""

import math

import pytest

from kimijax.config.loading import parse_yaml
from kimijax.fit import compare, read_table
from kimijax.report import write_report
from kimijax.sweeps import plan_study

RATES = [0.002, 0.004, 0.008]


def kinds(verdict):
    return {finding["kind"] for finding in verdict["fairness"]["findings"]}


def as_pasted(outcome):
    """The rules as the command prints them."""
    return parse_yaml("rates:" + outcome.summary().partition("\nrates:")[2], "the summary")


@pytest.fixture
def parting_optima(lab):
    """The arms' best rates agree on the lowest rung, and part from there."""
    exponents = {"adamw": -0.25, "muon": -0.75}
    lab.best_rate = lambda kind, params: 0.004 * (params / 13_000) ** exponents[kind]
    return lab


def test_a_rate_that_is_extrapolated_badly_gives_no_trend(parting_optima):
    lab = parting_optima
    verdict = lab.run(seeds=3, tuning={"rates": RATES, "rungs": 1}).to_raw()
    muon = verdict["verdicts"]["muon"]
    assert muon["low"] < lab.gain < muon["high"] and muon["trend"]["direction"] == "cannot tell"
    assert {rule["search"]["fitted"] for rule in verdict["tuning"]["rates"].values()} == {0}

    def refitted(**columns):
        return compare(read_table(lab.out, columns=columns).results(), "adamw").verdicts["muon"]

    assert refitted().trend.low == pytest.approx(muon["trend"]["low"])
    assert refitted(tuning_regret="").trend.direction == "shrinks", "as it would without the regret"


def test_a_search_on_every_rung_removes_the_uncertainty(parting_optima):
    def width(rungs):
        outcome = parting_optima.run(seeds=3, tuning={"rates": RATES, "rungs": rungs})
        trend = outcome.comparison.verdicts["muon"].trend
        assert trend.low < 1 < trend.high
        return math.log(trend.high / trend.low)

    assert width("all") < width(1) / 2


def test_pasted_rules_keep_their_uncertainty_and_their_flag(lab):
    lab.best_rate = lambda kind, params: {"adamw": 0.004, "muon": 1.0}[kind]
    grid = {"grid.optimizer.weight_decay": [0.1]}  # This puts a dot in the arms' names.
    searched = lab.run(tuning={"rates": RATES, "rungs": 1, "widen": 0}, **grid)
    regrets = [row["tuning_regret"] for row in lab.table() if row["rung"] != "16x2"]
    pasted = lab.run(**as_pasted(searched), **grid).to_raw()
    assert "rate_on_edge" in kinds(pasted)
    assert pasted["tuning"]["origins"] == searched.to_raw()["tuning"]["origins"]
    assert [row["tuning_regret"] for row in lab.table() if row["rung"] != "16x2"] == regrets


def test_rates_with_no_search_behind_them_say_so(lab):
    tuning = lab.run(rates={"adamw": 0.004, "muon": 0.01}).to_raw()["tuning"]
    assert len(tuning["origins"]) == 2 and not any(
        "search" in rule for rule in tuning["rates"].values()
    )
    assert {row["tuning_regret"] for row in lab.table()} == {""}


def test_mup_assumes_that_the_rate_stays(lab):
    tuning = lab.run(**{"tuning": {"rates": RATES, "rungs": 1}, "model.mup_base_width": 16})
    assert {rule["exponent"] for rule in tuning.to_raw()["tuning"]["rates"].values()} == {0}


def test_batch_size_and_weight_decay_are_searched_at_equal_compute(lab):
    best = {"adamw": (4, 0.1), "muon": (16, 0.01)}

    def penalty(config, size):
        own = config.train.batch_size, config.optimizer.weight_decay
        wanted = best[config.optimizer.kind]
        return 0.1 * sum(math.log(a / b) ** 2 for a, b in zip(own, wanted, strict=True))

    lab.penalty, lab.best_rate = penalty, lambda kind, params: 0.004
    tuning = {"rates": RATES, "batch_sizes": [2, 4, 8], "weight_decays": [0.01, 0.1, 1], "rungs": 1}
    assert plan_study(lab.study(tuning=tuning), lab.out).tuning_runs == 2 * (3 + 2 + 2)
    outcome = lab.run(tuning=tuning)
    rows = {(row["arm"], row["rung"]): row for row in lab.table()}
    for arm, (batch_size, decay) in best.items():
        lowest, top = rows[arm, "16x2"], rows[arm, "64x2"]
        assert (int(lowest["batch_size"]), float(lowest["lr"])) == (batch_size, 0.004)
        assert float(top["weight_decay"]) == pytest.approx(decay, rel=0.1)
        assert float(lowest["weight_decay"]) == decay and int(top["batch_size"]) > batch_size
        assert float(top["flops"]) == pytest.approx(float(rows["adamw", "64x2"]["flops"]), rel=1e-3)
    assert not kinds(outcome.to_raw()) & {"unmatched_flops", "rate_on_edge"}
    write_report(lab.out)
    assert (lab.out / "report/tuning_rung1_batch_size.svg").exists()

    lab.run(**as_pasted(outcome))
    assert {config.model.width for config in lab.started} <= {16}, "the rules are the same"
