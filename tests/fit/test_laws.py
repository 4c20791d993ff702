import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special

from kimijax.errors import UserError
from kimijax.fit import Result, fit_isoflop, fit_params_tokens_law, fit_power_law


def power_runs(floor=1.6, exponent=0.1, rungs=8, noise=0.0, stream=0):
    rng = np.random.default_rng(stream)
    return [
        Result("a", flops, floor + 2 * (flops / 1e17) ** -exponent + rng.normal(0, noise))
        for flops in np.geomspace(1e17, 1e21, rungs)
    ]


def run(params, tokens, noise=0.0):
    loss = 1.8 + 480 / params**0.34 + 2100 / tokens**0.37 + noise
    return Result("a", 6 * params * tokens, loss, params=params, tokens=tokens)


def grid(ratios=(5, 20, 80), noise=0.0):
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1e7, 1e9, 6)
    return [run(size, ratio * size, rng.normal(0, noise)) for size in sizes for ratio in ratios]


@given(floor=st.floats(0.3, 3), exponent=st.floats(0.04, 0.6))
@settings(max_examples=8)
def test_power_law_is_recovered_with_a_free_or_pinned_floor(floor, exponent):
    expected = {"E": floor, "A": 2 * 1e17**exponent, "alpha": exponent}
    runs = power_runs(floor, exponent)
    assert fit_power_law(runs).values == pytest.approx(expected, rel=1e-5)
    assert fit_power_law(runs, floor=floor).values == pytest.approx(expected, rel=1e-5)


def test_the_optimum_is_the_one_that_scipy_finds():
    runs = grid(noise=0.01)
    params, tokens, losses = np.array([[r.params, r.tokens, r.loss] for r in runs]).T

    def misses(x):
        return np.log(
            x[0] + np.exp(x[1]) / params ** x[3] + np.exp(x[2]) / tokens ** x[4]
        ) - np.log(losses)

    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 5000}
    start = [1.8, np.log(480), np.log(2100), 0.34, 0.37]
    best = optimize.least_squares(misses, start, loss="huber", f_scale=1e-3, **tight).x
    law = fit_params_tokens_law(runs)
    assert law.objective == pytest.approx(special.huber(1e-3, misses(best)).sum(), rel=1e-8)
    assert [law.values[name] for name in ("E", "alpha", "beta")] == pytest.approx(
        best[[0, 3, 4]], rel=1e-4
    )


def test_one_bad_run_barely_moves_the_law_and_is_reported():
    runs = power_runs(rungs=12)
    runs[5] = replace(runs[5], loss=1.5 * runs[5].loss)
    law = fit_power_law(runs)
    assert law.values["alpha"] == pytest.approx(0.1, rel=0.02)
    assert any("1 of 12" in warning for warning in law.warnings)


@pytest.mark.slow
def test_a_short_ladders_interval_covers_the_exponent():
    laws = [fit_power_law(power_runs(rungs=6, noise=0.004, stream=n)) for n in range(200)]
    covered = [law.intervals["alpha"][0] < 0.1 < law.intervals["alpha"][1] for law in laws]
    assert 0.9 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("rungs", [8, 40], ids=["noise", "trunks"])
def test_near_copies_on_one_trunk_do_not_shrink_the_error(rungs):
    runs = power_runs(rungs=rungs, noise=0.01)
    branches = [
        replace(each, flops=each.flops * (1 + 1e-4 * branch), trunk=f"t{index}")
        for index, each in enumerate(runs)
        for branch in range(4)
    ]
    alone, together = (fit_power_law(each, floor=1.6).errors["alpha"] for each in (runs, branches))
    assert together == pytest.approx(alone, rel=0.25)


def test_a_floor_that_is_not_there_is_flagged():
    law = fit_power_law(power_runs(floor=0, exponent=0.02, rungs=5, noise=0.003))
    assert any("--floor" in warning for warning in law.warnings)


@pytest.mark.parametrize(
    ("fit", "runs", "message"),
    [
        (fit_power_law, power_runs(rungs=3), r"^3 .* 3 parameters"),
        (fit_power_law, power_runs(exponent=-0.1), r"flops .*--law power"),
        (fit_power_law, power_runs(exponent=0.0), r"flops .*--law power"),
        (lambda runs: fit_power_law(runs, floor=9), power_runs(), "--floor is 9"),
        (fit_params_tokens_law, grid(ratios=[20]), r"^Tokens .* params"),
        (fit_params_tokens_law, grid()[:6], r"3 .* params .* 2\."),
        (fit_params_tokens_law, power_runs(), "params and tokens"),
        (fit_isoflop, grid(), "3 budgets"),
    ],
)
def test_refusals(fit, runs, message):
    with pytest.raises(UserError, match=message):
        fit(runs)


def test_isoflop_finds_the_analytic_optimum_and_lists_a_budget_that_misses_it():
    def best_size(flops):
        return (0.34 * 480 / (0.37 * 2100)) ** (1 / 0.71) * (flops / 6) ** (0.37 / 0.71)

    def budget(flops, centre):
        sizes = centre * best_size(flops) * np.geomspace(0.4, 2.5, 5)
        return [run(size, flops / (6 * size)) for size in sizes]

    runs = [each for flops in (1e18, 1e19, 1e20, 1e21) for each in budget(flops, 1.0)]
    fit = fit_isoflop(runs + budget(1e22, 0.2))
    assert [best.params for best in fit.optima] == pytest.approx(
        [best_size(best.flops) for best in fit.optima], rel=0.01
    )
    assert [fit.params.exponent, fit.tokens.exponent] == pytest.approx([0.37 / 0.71, 0.34 / 0.71])
    [warning] = fit.warnings
    assert "1e+22" in warning
    assert "larger" in warning


def isoflop_grid():
    """Its smallest and largest models are far worse than the rest of their budgets."""
    budgets = [(flops, (flops / 120) ** 0.5) for flops in (1e17, 1e18, 1e19, 1e20)]
    shapes = [(flops, best * off) for flops, best in budgets for off in (0.01, 0.5, 1, 2, 100)]
    return [run(size, flops / (6 * size)) for flops, size in shapes]


@pytest.mark.parametrize("index", [0, 7, -1], ids=["cheapest", "middle", "costliest"])
@pytest.mark.parametrize(
    ("fit", "runs"),
    [
        (fit_power_law, power_runs(rungs=10, noise=0.004)),
        (fit_params_tokens_law, grid(noise=0.004)),
        (fit_isoflop, isoflop_grid()),
    ],
    ids=["power", "params-tokens", "isoflop"],
)
def test_a_diverged_run_is_left_out_and_listed(fit, runs, index):
    sound = [each for each in runs if each is not runs[index]]
    found = fit([*sound, replace(runs[index], loss=3 * runs[index].loss)]).to_raw()
    expected = fit(sound).to_raw()
    listed, *others = found.pop("warnings")
    assert f"{runs[index].flops:.3g} FLOPs" in listed and f"{3 * runs[index].loss:.4g}" in listed
    assert others == expected.pop("warnings")
    assert found == expected


def test_the_ends_of_an_isoflop_budget_have_not_diverged():
    runs = isoflop_grid()
    assert max(each.loss for each in runs[:5]) > 1.5 * np.median([each.loss for each in runs[:5]])
    assert fit_params_tokens_law(runs).points == len(runs)


def scattered(rows, rng):
    shapes = zip(10 ** rng.uniform(7, 9, rows), 10 ** rng.uniform(0.7, 2, rows), strict=True)
    return [run(size, ratio * size, rng.normal(0, 0.01)) for size, ratio in shapes]


def seeded(rows, rng):
    """Three seeds, each lucky on all of its runs."""
    luck = rng.normal(0, 0.005, 3)
    return [
        replace(each, seed=seed, loss=each.loss * np.exp(luck[seed] + rng.normal(0, 0.002)))
        for each in scattered(rows // 3, rng)
        for seed in range(3)
    ]


@pytest.mark.parametrize("table", [scattered, seeded])
def test_a_large_table_takes_memory_in_proportion_to_its_rows(table):
    runs = table(10_000, np.random.default_rng(0))
    tracemalloc.start()
    law = fit_params_tokens_law(runs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5000 * len(runs)
    assert (law.points, law.resampled) == (len(runs), "pooled noise")
    assert [law.values["alpha"], law.values["beta"]] == pytest.approx([0.34, 0.37], rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("table", [scattered, seeded])
def test_a_pooled_tables_errors_match_the_spread_of_its_estimates(table):
    laws = [fit_params_tokens_law(table(900, np.random.default_rng(n))) for n in range(60)]
    for name, true in {"E": 1.8, "alpha": 0.34, "beta": 0.37}.items():
        assert (
            np.mean([low < true < high for low, high in (x.intervals[name] for x in laws)]) > 0.85
        )
        spread = np.std([law.values[name] for law in laws])
        assert np.median([law.errors[name] for law in laws]) < 2.5 * spread
