"""The optimum of a law, against SciPy's on tables that barely determine it."""

import numpy as np
import pytest
from scipy import optimize

from kimijax.errors import UserError
from kimijax.fit import Result, fit_params_tokens_law, fit_power_law

TIERS = [()] * 6 + [pytest.mark.slow] * 10 + [pytest.mark.exhaustive] * 34
STREAMS = [pytest.param(stream, marks=tier) for stream, tier in enumerate(TIERS)]


def hard_table(stream):
    """A few noisy runs over a short range, with shallow exponents and a weak floor or none."""
    rng = np.random.default_rng(stream)
    floor, span = rng.choice([0, 0.5, 1.7]), rng.choice([5, 20, 100])
    if stream % 2:
        sizes = np.geomspace(1, span, rng.integers(5, 9))[None]
    else:
        params = np.repeat(np.geomspace(1, span**0.5, rng.integers(3, 5)), 3)
        sizes = np.array([params, params * np.resize([1, 2, 4], len(params))])
    # Evenly spaced sizes can give several optima of exactly the same cost.
    sizes = sizes * np.exp(rng.uniform(-0.005, 0.005, sizes.shape))
    losses = floor + 2 * (sizes ** -rng.uniform(0.02, 0.3, (len(sizes), 1))).mean(axis=0)
    return sizes, losses * np.exp(rng.normal(0, rng.choice([5e-4, 3e-3, 1e-2]), len(losses)))


def law(x, sizes):
    heights, exponents = x[1:].reshape(2, -1, 1)
    return x[0] + (np.exp(heights) * sizes**-exponents).sum(axis=0)


def scipy_optimum(sizes, losses, least_squares):
    def misses(x):
        return law(x, sizes) - losses if least_squares else np.log(law(x, sizes) / losses)

    rng, count = np.random.default_rng(0), len(sizes)
    options = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 2000, "x_scale": "jac"}
    options |= {"bounds": ([0] + [-20] * count + [-5] * count, 20), "jac": "cs"}
    options |= {} if least_squares else {"loss": "huber", "f_scale": 1e-3}
    fits = []
    for floor in np.linspace(0.01, 0.9, 8) * losses.min():
        heights = np.full(count, np.log((losses.max() - floor) / count))
        start = [floor, *heights, *rng.uniform(0.02, 0.6, count)]
        fits.append(optimize.least_squares(misses, start, **options))
    best = min(fits, key=lambda fit: fit.cost)
    return best.x, best.cost * (2 if least_squares else 1)


@pytest.mark.parametrize("least_squares", [False, True], ids=["huber", "squares"])
@pytest.mark.parametrize("stream", STREAMS)
def test_a_flat_valley_is_followed_to_the_optimum(stream, least_squares):
    sizes, losses = hard_table(stream)
    names = ["flops"] if len(sizes) == 1 else ["params", "tokens"]
    fit = fit_power_law if len(sizes) == 1 else fit_params_tokens_law
    runs = [
        Result("a", loss=loss, **{"flops": size.prod(), **dict(zip(names, size, strict=True))})
        for size, loss in zip(sizes.T, losses, strict=True)
    ]
    best, cost = scipy_optimum(sizes, losses, least_squares)
    if best[-len(sizes) :].min() <= 0:
        with pytest.raises(UserError, match=r"(flops|params|tokens) .*--law power"):
            fit(runs, least_squares=least_squares)
        return
    ours = fit(runs, least_squares=least_squares)
    assert ours.objective <= cost * (1 + 1e-8)
    far = 10 * sizes.max(axis=1)
    expected = law(best, far[:, None]).item()
    assert ours.loss(**dict(zip(names, far, strict=True))) == pytest.approx(expected, rel=1e-4)
