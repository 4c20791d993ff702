"""Tables on which a verdict could be confidently wrong."""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

from kimijax.errors import UserError
from kimijax.fit import Result, compare, read_table


def one_size(**arms):
    return [Result(arm, 1e9, loss, seed) for arm in arms for seed, loss in enumerate(arms[arm])]


def table(rng, *, seeds=3, gain=1.0, luck=0.0):
    return [
        Result(arm, flops, 1.7 + 60 * (m * flops) ** -0.1 + lucky + rng.normal(0, 0.004), seed)
        for arm, m in {"base": 1, "new": gain}.items()
        for seed, lucky in enumerate(rng.normal(0, luck, seeds))
        for flops in np.geomspace(1e17, 1e19, 5)
    ]


def test_one_size_gives_the_paired_t_interval():
    base, new = [3.0, 3.2, 2.9], [2.9, 3.08, 2.82]
    test = scipy.stats.ttest_rel(new, base).confidence_interval()
    verdict = compare(one_size(base=base, new=new), "base").to_raw()["verdicts"]["new"]
    wanted = {"value": -0.1, "low": test.low, "high": test.high, "seeds": 3}
    assert verdict["difference"] == pytest.approx(wanted)
    assert (verdict["outcome"], verdict["multiplier"]) == ("better", None)


@pytest.mark.parametrize("seed_of", [lambda run: 0, lambda run: f"{run.arm}{run.seed}"])
def test_one_size_without_pairs_gives_welchs_interval(seed_of):
    base, new = [3.0, 3.2, 2.9], [2.9, 3.08, 2.82, 3.0]
    results = [replace(run, seed=seed_of(run)) for run in one_size(base=base, new=new)]
    gap = compare(results, "base").verdicts["new"].difference
    test = scipy.stats.ttest_ind(new, base, equal_var=False).confidence_interval()
    assert (gap.low, gap.high) == pytest.approx((test.low, test.high))


def test_one_size_with_one_seed_gives_the_estimate_alone():
    verdict = compare(one_size(base=[3.0], new=[2.0]), "base").verdicts["new"]
    assert (verdict.difference.value, verdict.difference.low) == (-1.0, None)
    assert verdict.outcome == "cannot tell"


def test_a_seed_that_stalls_counts_against_its_arm():
    verdict = compare(one_size(base=[0.4, 0.5, 0.45], new=[0.01, 0.02, 2.5]), "base").verdicts[
        "new"
    ]
    assert (verdict.difference.seeds, verdict.outcome) == (3, "cannot tell")


def test_one_size_allows_for_a_learning_rate_that_may_be_poor():
    results = one_size(base=[3.0, 3.2, 2.9], new=[2.9, 3.09, 2.81])
    uncertain = [replace(run, tuning_regret=0.02 * (run.arm == "base")) for run in results]
    outcomes = [compare(each, "base").verdicts["new"].outcome for each in (results, uncertain)]
    assert outcomes == ["better", "cannot tell"]


def test_a_higher_accuracy_is_better():
    results = one_size(base=[0.0, 0.1, 0.05], new=[0.9, 1.0, 0.9])
    verdict = compare(results, "base", higher_is_better=True).verdicts["new"]
    gap = verdict.difference
    assert verdict.outcome == "better" and 0 < gap.low < gap.value < gap.high
    assert gap.value == pytest.approx(2.65 / 3)


def test_a_ladder_of_accuracies_has_the_multiplier_of_its_error_rates():
    errors = [replace(run, loss=run.loss / 4) for run in table(np.random.default_rng(0), gain=1.5)]
    scores = [replace(run, loss=1 - run.loss) for run in errors]
    found, wanted = compare(scores, "base", higher_is_better=True), compare(errors, "base")
    assert found.verdicts["new"].low == pytest.approx(wanted.verdicts["new"].low)
    assert found.predict("new", 1e20).low == pytest.approx(1 - wanted.predict("new", 1e20).high)


def test_accuracies_that_do_not_rise_are_compared_at_the_largest_size():
    flat = table(np.random.default_rng(0))
    rng = np.random.default_rng(1)
    flat = [replace(run, loss=rng.normal(0.25 + 0.2 * (run.arm == "new"), 0.01)) for run in flat]
    verdict = compare(flat, "base", higher_is_better=True).verdicts["new"]
    assert verdict.outcome == "better" and verdict.difference.low < 0.2 < verdict.difference.high


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize(
    ("count", "least"),
    [
        pytest.param(150, 136, marks=pytest.mark.slow),
        pytest.param(1000, 930, marks=pytest.mark.exhaustive),
    ],
)
def test_a_seed_by_arm_interaction_seldom_gets_a_verdict(seeds, count, least):
    rng = np.random.default_rng(0)
    tables = (table(rng, seeds=seeds, luck=0.004) for _ in range(count))
    outcomes = [compare(each, "base").verdicts["new"].outcome for each in tables]
    assert outcomes.count("cannot tell") >= least


def test_repeats_without_seeds_are_not_paired_by_their_rank():
    rng = np.random.default_rng(0)
    tables = ([replace(run, seed=0) for run in table(rng, seeds=4)] for _ in range(40))
    outcomes = [compare(each, "base").verdicts["new"].outcome for each in tables]
    assert outcomes.count("cannot tell") >= 36


def test_a_learning_rate_that_is_extrapolated_badly_is_no_trend():
    def mistuned(run):
        miss = 0.25 * math.log(run.flops / 1e17) / 2
        loss = run.loss * (1 + 0.04 * miss**2 * (run.arm == "new"))
        return replace(run, loss=loss, tuning_regret=0.04 * (0.4 / 0.25 * miss) ** 2)

    results = [mistuned(run) for run in table(np.random.default_rng(0), gain=1.2)]
    blind = compare([replace(run, tuning_regret=None) for run in results], "base").verdicts["new"]
    verdict = compare(results, "base").verdicts["new"]
    assert blind.trend.direction == "shrinks"
    assert verdict.trend.direction == "cannot tell"
    assert 1 < verdict.low < 1.2 < verdict.high


@pytest.mark.parametrize("regret", [0.02, 0.05])
def test_a_regret_that_proves_groundless_moves_no_estimate(regret):
    results = table(np.random.default_rng(0), gain=1.3)
    uncertain = [
        replace(run, tuning_regret=regret * math.log10(run.flops / 1e17) / 2) for run in results
    ]
    verdict = compare(uncertain, "base").verdicts["new"]
    assert verdict.low < 1.3 < verdict.high
    assert verdict.multiplier == pytest.approx(1.3, rel=0.05)


def test_a_regret_that_hides_the_curve_is_named_as_the_cause():
    results = table(np.random.default_rng(0), gain=1.3)
    with pytest.raises(UserError, match="tuning_regret"):
        compare([replace(run, tuning_regret=0.2 * (run.flops > 2e17)) for run in results], "base")


def test_an_isoflop_grid_is_compared_at_each_arms_best_size():
    def loss(params, tokens):
        return 1.8 + 480 / params**0.35 + 2100 / tokens**0.35

    rng = np.random.default_rng(0)
    results = [
        Result(
            arm, flops, loss(m * size, flops / 6 / size) + rng.normal(0, 0.002), seed, params=size
        )
        for arm, m in {"base": 1, "new": 1.5}.items()
        for seed in range(3)
        for flops in np.geomspace(1e17, 1e20, 4)
        for size in np.geomspace(1e7, 3e9, 16)
    ]
    verdict = compare(results, "base").verdicts["new"]
    assert verdict.low < 1.5 < verdict.high < 1.6
    assert (verdict.trend.direction, len(verdict.rungs)) == ("cannot tell", 4)


def surface(params, tokens, gain=1.0):
    return 1.7 + (400 / params**0.3 + 900 / tokens**0.3) / gain**0.15


@pytest.mark.parametrize("ratios", [(10, 30, 100), (20, 40, 80)])
def test_several_budgets_bias_neither_the_gain_nor_its_trend(ratios):
    rng = np.random.default_rng(0)
    results = [
        Result(arm, 6 * n * d, surface(n, d, gain) + rng.normal(0, 0.003), seed, params=n, tokens=d)
        for arm, gain in {"base": 1, "new": 3}.items()
        for n in np.geomspace(1e7, 3e8, 5)
        for d in n * np.array(ratios)
        for seed in range(3)
    ]
    verdict = compare(results, "base").verdicts["new"]
    assert 2.9 < verdict.low < 3 < verdict.high < 3.1
    assert verdict.trend.direction == "cannot tell"


@pytest.mark.parametrize("sizes", [np.geomspace(2.8e7, 1.8e9, 7), np.geomspace(1e7, 4e7, 3)])
def test_a_grid_that_misses_the_best_size_makes_no_arm_worse(sizes):
    rng = np.random.default_rng(0)
    results = [
        Result(arm, flops, surface(n, flops / 6 / n) + rng.normal(0, 0.002), seed, params=n)
        for arm, own in {"base": np.geomspace(2e7, 1.28e9, 7), "new": sizes}.items()
        for flops in np.geomspace(1e18, 1e20, 5)
        for n in own
        for seed in range(3)
    ]
    verdict = compare(results, "base").verdicts["new"]
    assert (verdict.outcome, verdict.trend.direction) == ("cannot tell", "cannot tell")


def test_the_cheapest_run_can_be_seen_to_diverge():
    results = table(np.random.default_rng(0), seeds=1, gain=1.5)
    results[5] = replace(results[5], loss=9.0)
    verdict = compare(results, "base").verdicts["new"]
    assert len(verdict.rungs) == 4 and 1 < verdict.low < 1.5 < verdict.high


def test_noisy_seconds_are_not_blamed_on_the_loss():
    rng = np.random.default_rng(0)
    results = [replace(run, seconds=rng.uniform(5, 9)) for run in table(rng, gain=1.5)]
    without_seconds = [replace(run, seconds=None) for run in results]
    comparison = compare(results, "base")
    assert comparison.verdicts["new"].wall_time is None
    [added] = set(comparison.warnings) - set(compare(without_seconds, "base").warnings)
    assert "seconds" in added and "loss" not in added.lower()


def test_ten_thousand_rows_give_a_narrow_interval_around_the_truth():
    results = table(np.random.default_rng(0), seeds=1000, gain=1.2)
    verdict = compare(results, "base").verdicts["new"]
    assert 1.19 < verdict.low < 1.2 < verdict.high < 1.21


def test_a_refusal_still_says_which_arm_is_lower():
    flat = {"base": [3.0, 3.1, 2.9, 3.1], "new": [2.7, 2.9, 2.7, 2.8]}
    results = [
        Result(arm, 10.0**rung, loss) for arm, own in flat.items() for rung, loss in enumerate(own)
    ]
    with pytest.raises(UserError, match=r"new .* 4 of 4 .* -0\.3 to -0\.2"):
        compare(results, "base")


def test_a_unit_in_a_header_scales_bare_numbers(tmp_path):
    (tmp_path / "t.csv").write_text("Params (M),tokens,loss\n41,1e9,3.0\n1.2B,2e9,2.5\n")
    table = read_table(str(tmp_path / "t.csv"), columns={"params": "Params (M)"})
    assert [result.params for result in table.results()] == [41e6, 1.2e9]
