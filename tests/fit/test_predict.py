import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kimijax.errors import UserError
from kimijax.fit import Result, fit_isoflop, fit_params_tokens_law, fit_power_law
from kimijax.fit.intervals import EXTRAPOLATION_ERROR, extrapolation_margin
from tests.fit.backtest import LAWS, backtest, read
from tests.fit.simulate_laws import WORLDS

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
COST = 7.5  # FLOPs per parameter and token


def truth(params, tokens):
    return 1.8 + 480 / params**0.34 + 2100 / tokens**0.37


def best_params(flops):
    return (0.34 * 480 / (0.37 * 2100)) ** (1 / 0.71) * (flops / COST) ** (0.37 / 0.71)


def runs_at(shapes, noise=0.002):
    rng = np.random.default_rng(0)
    return [
        Result("a", COST * n * d, truth(n, d) * math.exp(rng.normal(0, noise)), params=n, tokens=d)
        for n, d in shapes
    ]


def grid(ratios=(5, 20, 80), noise=0.002):
    return runs_at([(n, ratio * n) for n in np.geomspace(1e7, 1e9, 6) for ratio in ratios], noise)


def isoflop_grid(budgets, noise=0.002):
    sizes = [
        (flops, factor * best_params(flops))
        for flops in np.geomspace(1e18, 1e21, budgets)
        for factor in np.geomspace(0.4, 2.5, 5)
    ]
    return runs_at([(params, flops / COST / params) for flops, params in sizes], noise)


@pytest.fixture(scope="module")
def laws():
    return {
        "power": fit_power_law(grid([20])),
        "params-tokens": fit_params_tokens_law(grid()),
        "three budgets": fit_isoflop(isoflop_grid(3)),
        "six budgets": fit_isoflop(isoflop_grid(6)),
    }


@pytest.fixture(params=["power", "params-tokens", "three budgets", "six budgets"])
def law(request, laws):
    return laws[request.param]


def test_the_loss_is_the_laws_own(laws):
    assert laws["power"].predict(flops=1e23).loss == laws["power"].loss(flops=1e23)
    shape = {"params": 13e9, "tokens": 5e12}
    assert laws["params-tokens"].predict(**shape).loss == laws["params-tokens"].loss(**shape)


def test_the_interval_holds_the_truth_and_widens_with_distance(law):
    guesses = [law.predict(params=n, tokens=20 * n) for n in (1e9, 1e10, 1e11, 1e12, 1e13)]
    assert all(each.low < truth(each.params, each.tokens) < each.high for each in guesses)
    widths = [each.high - each.low for each in guesses]
    assert widths == sorted(widths)
    assert widths[0] < 0.03 * guesses[0].loss


@pytest.mark.parametrize("size", [1e-20, 1, 10**30, 1e35])
def test_the_interval_is_sensible_at_any_distance(law, size):
    for guess in law.predict(flops=size), law.predict(params=size, tokens=size):
        assert 0 < guess.low < guess.loss < guess.high < math.inf


def test_among_exact_runs_there_is_no_doubt_and_beyond_them_only_the_forms():
    law = fit_params_tokens_law(grid(noise=0))
    among, beyond = law.predict(params=2e8, tokens=4e9), law.predict(params=1e9, tokens=8e11)
    assert among.high / among.low == pytest.approx(1, abs=1e-5)
    promised = truth(1e9, 8e10) / truth(1e9, 8e11)
    assert beyond.high / beyond.loss == pytest.approx(promised**EXTRAPOLATION_ERROR, rel=1e-5)


def test_a_shape_unlike_the_runs_is_beyond_them_though_each_variable_is_in_range():
    seen = np.log([(run.params, run.tokens) for run in grid()])

    def allowance(*shape):
        return extrapolation_margin(lambda logs: truth(*np.exp(logs).T), seen, np.log(shape))

    assert allowance(2e8, 4e9) == 0
    assert allowance(1e9, 1e8) > 0.1


def test_the_runs_own_noise_is_in_the_interval():
    runs = runs_at([(n, ratio * n) for n in np.geomspace(1e7, 1e9, 50) for ratio in (5, 20, 80)])
    guess = fit_params_tokens_law(runs).predict(params=1e8, tokens=2e9)
    assert math.log(guess.high / guess.low) == pytest.approx(2 * 1.96 * 0.002, rel=0.2)


def test_missing_variables_follow_the_tables_own_cost(laws):
    flops = COST * 1e10 * 2e11
    by_shape = laws["power"].predict(params=1e10, tokens=2e11)
    assert by_shape.flops == pytest.approx(flops)
    assert by_shape.loss == pytest.approx(laws["power"].loss(flops=flops))
    assert laws["params-tokens"].predict(flops=flops, params=1e10).tokens == pytest.approx(2e11)
    assert laws["params-tokens"].predict(flops=flops, tokens=2e11).params == pytest.approx(1e10)


@pytest.mark.parametrize(
    ("fit", "runs"),
    [
        (fit_params_tokens_law, grid(noise=0)),
        (fit_isoflop, isoflop_grid(3, noise=0)),
        (fit_isoflop, isoflop_grid(6, noise=0)),
    ],
)
def test_flops_alone_are_split_best(fit, runs):
    guess, params = fit(runs).predict(flops=1e23), best_params(1e23)
    assert [guess.params, guess.tokens] == pytest.approx([params, 1e23 / COST / params], rel=0.01)
    assert guess.loss == pytest.approx(truth(params, 1e23 / COST / params), rel=1e-3)


@pytest.mark.parametrize("bad", [0, -1e20, math.nan, math.inf, 1e300, "1e20"])
def test_an_unusable_variable_is_named(law, bad):
    with pytest.raises(UserError, match="at flops="):
        law.predict(flops=bad)
    with pytest.raises(UserError, match="at tokens="):
        law.predict(params=1e9, tokens=bad)


@pytest.mark.parametrize("given", [{}, {"params": 1e9}, {"tokens": 1e9}])
def test_missing_variables_are_refused(law, given):
    with pytest.raises(UserError, match=r"flops.*params.*tokens"):
        law.predict(**given)


def test_a_table_of_flops_alone_cannot_price_params_and_tokens():
    law = fit_power_law([replace(run, params=None, tokens=None) for run in grid([20])])
    with pytest.raises(UserError, match=r"FLOPs.*params and tokens"):
        law.predict(params=1e10, tokens=2e11)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORLDS)
def test_simulated_runs_are_held_up_to_tenfold_compute(name):
    held, _ = WORLDS[name].measure(tables=60)
    assert held[:2].min() >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    "table",
    [
        "chinchilla_points.csv",
        "overtraining_runs.csv",
        "headline/results/study/results.csv",
        "headline/results/second_corpus/results.csv",
    ],
)
def test_the_left_out_top_of_a_real_ladder_is_held(request, table):
    folder = EXPERIMENTS if "/" in table else request.getfixturevalue("published")
    for arms in read(folder / table).values():
        by_law = [backtest(law, arms) for law in [*LAWS, "isoflop"]]
        held = [np.mean([trial.held for fit in fits for trial in fit]) for fits in by_law if fits]
        assert min(held) >= 0.85
