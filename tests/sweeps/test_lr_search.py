import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax.sweeps.config import Tuning
from kimijax.sweeps.lr_search import SearchCurve, fit_rule, search
from kimijax.sweeps.rules import LearningRateRule

GRID = Tuning(rates=(0.002, 0.004, 0.008), widen=3)


def bowl(optimum):
    return lambda rate: 3 + 0.1 * math.log(rate / optimum) ** 2


def test_a_best_rate_inside_the_grid_is_not_widened():
    curve = search(GRID, 1000, bowl(0.0045))
    assert list(curve.losses) == [0.002, 0.004, 0.008]
    assert (curve.best, curve.on_edge) == (0.004, False)


@given(st.floats(math.log(0.0004), math.log(0.04)))
def test_the_search_widens_until_it_brackets_the_optimum(log_optimum):
    curve = search(GRID, 1000, bowl(math.exp(log_optimum)))
    assert not curve.on_edge
    assert curve.optimum == pytest.approx(math.exp(log_optimum))


def test_widening_is_bounded():
    curve = search(GRID, 1000, bowl(10.0))
    assert list(curve.losses) == [0.002, 0.004, 0.008, 0.016, 0.032, 0.064]
    assert (curve.best, curve.optimum, curve.on_edge) == (0.064, 0.064, True)


def test_it_waits_for_each_round():
    known = {0.002: 3.2, 0.004: 3.1, 0.008: 3.0}
    curve = search(GRID, 1000, known.get)
    assert curve.losses == {**known, 0.016: None}
    assert not curve.complete


def test_a_diverged_neighbour_closes_the_search():
    curve = search(GRID, 1000, lambda rate: math.inf if rate > 0.01 else 3 - rate)
    assert (curve.best, curve.optimum, curve.on_edge) == (0.008, 0.008, False)


def test_it_goes_down_when_every_rate_diverges():
    curve = search(GRID, 1000, lambda rate: math.inf if rate > 0.0015 else bowl(0.001)(rate))
    assert (curve.best, curve.on_edge) == (0.001, False)


def test_a_failed_neighbour_is_no_evidence():
    curve = search(GRID, 1000, {0.002: 3.2, 0.004: 3.1, 0.008: math.nan}.get)
    assert (curve.best, curve.on_edge, curve.complete) == (0.004, True, True)
    assert search(GRID, 1000, lambda rate: math.nan).best is None


def curves(optima):
    wide = Tuning(rates=GRID.rates, widen=12)
    return [search(wide, params, bowl(rate)) for params, rate in optima.items()]


def test_a_wide_ladder_fixes_the_exponent():
    truth = LearningRateRule(lr=0.01, params=1e5, exponent=-0.4)
    rule = fit_rule(curves({size: truth.at(size) for size in (1e4, 1e5, 1e6, 1e7, 1e8)}))
    assert rule.exponent == pytest.approx(-0.4, abs=0.01)
    assert rule.at(1e6) == pytest.approx(truth.at(1e6), rel=0.01)


def test_one_rung_gives_the_prior_exponent():
    rule = fit_rule(curves({50_000: 0.005}))
    assert (rule.lr, rule.params, rule.exponent, rule.search.fitted) == (0.005, 5e4, -0.25, 0)
    assert fit_rule([SearchCurve({0.1: math.inf}, 1000)]) is None


@given(st.floats(math.log(0.0025), math.log(0.0065)))
def test_the_regret_of_a_bracketed_rate_is_what_the_optimum_would_save(log_optimum):
    loss_at = bowl(math.exp(log_optimum))
    curve = search(GRID, 1000, loss_at)
    assert curve.regret * loss_at(curve.best) == pytest.approx(loss_at(curve.best) - 3, abs=1e-9)


def test_doubt_grows_with_distance_and_on_an_edge():
    inside, on_edge = (fit_rule([search(GRID, 10**5, bowl(best))]) for best in (0.004, 1.0))
    near, far = (inside.regret(size, inside.at(size)) for size in (1e5, 1e7))
    assert 0 < near < far / 10
    assert on_edge.search.on_edge and on_edge.regret(1e5, on_edge.lr) > 10 * near


@pytest.mark.parametrize("second", [0.002, 0.008])
def test_two_close_noisy_rungs_do_not_throw_the_rate_far_off(second):
    """A line through these points would move the rate 2,500-fold over the next hundredfold."""
    rule = fit_rule(curves({100_000: 0.004, 150_000: second}))
    assert 0.004 / 8 < rule.at(15_000_000) < 0.004
