import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimijax.errors import UserError
from kimijax.fit import Result, compare
from kimijax.fit.grouping import place
from tests.fit.simulate import FULL, PLAIN


def ladder(gains, *, rungs=5, seeds=1, noise=0.002, stream=0):
    rng = np.random.default_rng(stream)
    return [
        Result(arm, flops, true_loss(gain * flops) + rng.normal(0, noise), seed, f"r{rung}")
        for arm, gain in {"base": 1.0, **gains}.items()
        for seed in range(seeds)
        for rung, flops in enumerate(2e17 * 3.5 ** np.arange(rungs))
    ]


def true_loss(flops):
    return 1.6 + 95.18 * flops**-0.0941


def ends(verdict):
    return [verdict.multiplier, verdict.low, verdict.high]


@given(gain=st.floats(0.2, 6), rungs=st.integers(3, 7))
@settings(max_examples=20)
def test_recovers_any_gain_without_noise(gain, rungs):
    comparison = compare(ladder({"new": gain}, rungs=rungs, noise=0), "base")
    assert ends(comparison.verdicts["new"]) == pytest.approx([gain] * 3, rel=1e-3)
    assert comparison.predict("new", 1e21).loss == pytest.approx(true_loss(gain * 1e21), rel=1e-3)


def test_outcomes_and_their_words():
    comparison = compare(ladder({"up": 1.5, "down": 0.7, "same": 1.0}), "base")
    outcomes = {arm: verdict.outcome for arm, verdict in comparison.verdicts.items()}
    assert outcomes == {"up": "better", "down": "worse", "same": "cannot tell"}
    for arm, verdict in comparison.verdicts.items():
        assert verdict.sentence in comparison.summary()
        assert all(word in verdict.sentence.lower() for word in (arm, verdict.outcome, "base"))
    assert comparison.verdicts["same"].extra_runs.sentence in comparison.summary()
    assert comparison.verdicts["up"].extra_runs is None


@given(seed=st.integers(0, 1000), unit=st.sampled_from([1e-19, 1.0, 1e3]))
@settings(max_examples=10)
def test_order_units_and_direction_do_not_matter(seed, unit):
    results = ladder({"new": 1.3}, seeds=2, stream=seed)
    expected = ends(compare(results, "base").verdicts["new"])
    moved = [replace(each, flops=each.flops * unit, loss=each.loss / 2) for each in results]
    np.random.default_rng(seed).shuffle(moved)
    assert ends(compare(moved, "base").verdicts["new"]) == pytest.approx(expected, rel=1e-4)
    reverse = compare(results, "new").verdicts["base"]
    assert reverse.multiplier == pytest.approx(1 / expected[0], rel=2e-3)


def test_offsets_that_the_arms_share_do_not_hide_a_small_gain():
    offsets = np.random.default_rng(1).normal(0, 0.03, (3, 5))
    results = [
        replace(each, loss=each.loss + offsets[each.seed, int(each.rung[1])], rung=None)
        for each in ladder({"new": 1.03}, seeds=3, noise=0.001)
    ]
    assert compare(results, "base").verdicts["new"].outcome == "better"


def test_branches_of_a_trunk_are_not_independent_evidence():
    world = replace(PLAIN, run=0.0002, trunk=0.01, budgets=(1, 1.2, 1.4, 1.6))
    results = world.study(1, np.random.default_rng(0))
    branched = compare(results, "baseline").verdicts["variant"]
    single = compare(results[::4], "baseline").verdicts["variant"]
    assert math.log(branched.high / branched.low) > 0.7 * math.log(single.high / single.low)


def test_a_seed_that_is_lucky_in_one_arm_widens_the_interval():
    plain = ladder({"new": 1.1}, seeds=3, noise=0.001)
    lucky = [
        replace(each, loss=each.loss + 0.02 * (each.seed - 1) * (each.arm == "new"))
        for each in plain
    ]
    assert compare(plain, "base").verdicts["new"].outcome == "better"
    assert compare(lucky, "base").verdicts["new"].outcome == "cannot tell"


def test_budgets_off_the_compute_curve_do_not_bias_the_gain():
    def loss(params, tokens):
        return 1.8 + 480 / params**0.35 + 2100 / tokens**0.35

    results = [
        Result(arm, 6 * ratio * size**2, loss(boost * size, boost * ratio * size), params=size)
        for arm, boost in {"base": 1, "new": math.sqrt(1.5)}.items()
        for size in np.geomspace(2e7, 3e8, 5)
        for ratio in (5, 20, 80)
    ]
    comparison = compare(results, "base")
    verdict = comparison.verdicts["new"]
    assert verdict.low < 1.5 < verdict.high
    assert verdict.multiplier == pytest.approx(1.5, rel=0.02)
    ahead = comparison.predict("base", 6 * 5 * 6e8**2, branch=0)
    assert ahead.low < loss(6e8, 5 * 6e8) < ahead.high
    assert ahead.loss == pytest.approx(loss(6e8, 5 * 6e8), abs=0.02)


def test_unnamed_rungs_and_trunks_are_inferred():
    named = FULL.study(2, np.random.default_rng(0))
    bare = [replace(each, rung=None, trunk=None) for each in named]

    def places(results):
        return {row.result.loss: (row.size, row.branch) for row in place(results)}

    assert places(bare) == places(named)


def test_rows_line_up_despite_gaps_and_unequal_flops():
    flops = {"base": [1, 4, 64, 256], "new": [5, 20, 80, 320]}
    rows = place([Result(arm, each, 3.0) for arm in flops for each in flops[arm]])
    sizes = {row.result.flops: row.size for row in rows}
    assert sizes == {1: 0, 4: 1, 5: 1, 20: 2, 64: 3, 80: 3, 256: 4, 320: 4}


def test_a_large_uneven_gain_on_a_short_bumpy_ladder():
    losses = {"base": [3.1, 2.83, 2.49, 2.27], "new": [2.62, 2.40, 2.20, 2.06]}
    results = [
        Result(arm, flops, loss)
        for arm in losses
        for flops, loss in zip(np.geomspace(1e11, 3e12, 4), losses[arm], strict=True)
    ]
    # A second seed that agrees shows that none of this is luck.
    again = [replace(each, seed=1, loss=each.loss + 0.01) for each in results]
    verdict = compare(results + again, "base").verdicts["new"]
    # Where the losses overlap, the baseline's curve can be read off by interpolation.
    logs = np.log(np.geomspace(1e11, 3e12, 4))
    read_off = np.exp(np.interp([-2.62, -2.40], -np.array(losses["base"]), logs) - logs[:2])
    assert 2 < verdict.low < read_off.min() < read_off.max() < verdict.high < 10


def test_wall_time_charges_for_a_slower_step():
    results = [
        replace(each, seconds=each.flops * (2e-15 if each.arm == "new" else 1e-15))
        for each in ladder({"new": 1.4})
    ]
    verdict = compare(results, "base").verdicts["new"]
    assert verdict.wall_time.multiplier == pytest.approx(verdict.multiplier / 2, rel=2e-3)
    assert verdict.wall_time.classify() == "worse"
    partly = compare([replace(results[0], seconds=None), *results[1:]], "base")
    assert partly.verdicts["new"].wall_time is None
    [added] = set(partly.warnings) - set(compare(results, "base").warnings)
    assert "seconds" in added


def test_the_extra_runs_usually_settle_it():
    settled = []
    for stream in range(60):
        first = ladder({"new": 1.04}, noise=0.005, stream=stream)
        verdict = compare(first, "base").verdicts["new"]
        if verdict.extra_runs and (extra := verdict.extra_runs).seeds:
            more = ladder({"new": verdict.multiplier}, seeds=11, noise=0.005, stream=1000 + stream)
            more = [run for run in more if 0 < run.seed <= extra.seeds and run.rung in extra.rungs]
            assert sum(run.flops for run in more) == pytest.approx(extra.flops)
            settled.append(compare(first + more, "base").verdicts["new"].outcome != "cannot tell")
    assert len(settled) > 15
    assert np.mean(settled) > 0.6


def test_no_runs_are_advised_for_a_vanishing_difference():
    base = ladder({}, noise=0.004)
    wobble = [0.004, -0.004, 0.0, -0.003, 0.003]
    twin = [replace(r, arm="new", loss=r.loss + w) for r, w in zip(base, wobble, strict=True)]
    extra = compare(base + twin, "base").verdicts["new"].extra_runs
    assert (extra.seeds, extra.rungs, extra.flops) == (0, [], 0)
    assert " 10 " in extra.sentence and "tuning" not in extra.sentence


def test_shares_of_changes():
    gains = {"a": 2.0, "b": 1.25, "all": 2.5 * 1.1, "no-c": 2.5, "no-a": 1.25 * 1.1}
    changes = {"a": "a", "b": "b", "all": "abc", "no-c": "ab", "no-a": "bc", "unrun": "c"}
    a, b, c = compare(ladder(gains, noise=0), "base").shares(changes)
    assert [a.alone.multiplier, a.last.multiplier] == pytest.approx([2, 2], rel=1e-3)
    assert b.last is None
    assert c.alone is None
    expected = np.log([2, 1.25, 1.1]) / math.log(2.75)
    assert [each.share.value for each in (a, b, c)] == pytest.approx(expected, abs=1e-3)


def test_no_shares_of_an_unresolved_whole():
    comparison = compare(ladder({"a": 1.3, "ab": 1.0}), "base")
    assert [each.share for each in comparison.shares({"a": "a", "ab": "ab"})] == [None, None]


def test_raw_form_is_strict_json_with_bands_around_the_truth():
    raw = compare(ladder({"new": 1.2}, seeds=2), "base").to_raw()
    assert json.loads(json.dumps(raw, allow_nan=False)) == raw
    band = {name: np.array(values) for name, values in raw["bands"]["new"].items()}
    assert np.all(band["low"] < band["loss"]) and np.all(band["loss"] < band["high"])
    assert band["loss"] == pytest.approx(true_loss(1.2 * band["flops"]), abs=0.01)


@pytest.mark.parametrize(
    ("loss", "is_kept", "warnings"),
    [(math.nan, False, 1), (3.3, True, 1), (3.7, True, 2), (10.8, False, 1)],
    ids=["no loss", "an outlier", "also above the rung below", "diverged"],
)
def test_bad_runs_are_named(loss, is_kept, warnings):
    results = ladder({"new": 1.2}, seeds=2)
    bad = replace(results.pop(-3), loss=loss)
    comparison = compare([*results, bad], "base")
    assert sum("new (seed 1, rung r2, 2.45e+18" in each for each in comparison.warnings) == warnings
    assert (comparison.verdicts != compare(results, "base").verdicts) == is_kept


def test_unmatched_flops_and_lone_seeds_are_flagged():
    results = [
        replace(each, flops=1.3 * each.flops, seed=7) if each.arm == "new" else each
        for each in ladder({"new": 1.3}, noise=0)
    ]
    comparison = compare(results, "base")
    assert comparison.verdicts["new"].multiplier == pytest.approx(1.0, abs=1e-3)
    unmatched, one_seed = comparison.warnings
    assert "30%" in unmatched and "seed" in one_seed


@pytest.mark.parametrize(
    ("results", "named"),
    [
        ([], r"^No run .* loss"),
        (ladder({}), r"arm .* 'base'"),
        (ladder({"new": 1.2})[5:], r"'base'.*new"),
        (ladder({"new": 1.2})[4:], r"'base' .* 1\."),
        (ladder({"new": 1.2}, rungs=2)[:3], r"^3 .* 3 parameters"),
        ([replace(r, loss=9 - r.loss) for r in ladder({"new": 1.2})], r"^Loss .* 0 of 5"),
        ([replace(r, loss=3.0) for r in ladder({"new": 1.2})], r"^Loss .* \+0 to \+0"),
    ],
)
def test_refusals(results, named):
    with pytest.raises(UserError, match=named):
        compare(results, "base")


@pytest.mark.filterwarnings("error")
@given(
    st.integers(2, 4).flatmap(
        lambda rungs: st.lists(st.floats(1, 6), min_size=2 * rungs, max_size=2 * rungs)
    ),
    st.booleans(),
)
@settings(max_examples=150)
def test_any_smoke_study_gets_a_verdict_or_a_refusal(losses, falling):
    losses = sorted(losses, reverse=True) if falling else losses
    results = [
        Result(("base", "new")[index % 2], 1e9 * 3 ** (index // 2), loss, seconds=1 + index / 9)
        for index, loss in enumerate(losses)
    ]
    try:
        comparison = compare(results, "base")
    except UserError as error:
        assert re.search("does not clearly fall|distinct points|two amounts", str(error))
        return
    verdict = comparison.verdicts["new"]
    assert verdict.low <= verdict.multiplier <= verdict.high
    assert json.dumps(comparison.to_raw(), allow_nan=False)
    ahead = comparison.predict("new", 1e11)
    assert ahead.low <= ahead.loss <= ahead.high
