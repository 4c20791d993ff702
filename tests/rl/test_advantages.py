import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax.rl.advantages import BudgetControl, LengthReward, Outcomes, Toggle, advantages


def group(rewards=(1, 1, 1, 0), lengths=(10, 20, 50, 20), **more):
    rewards, lengths = np.array(rewards, float), np.array(lengths)
    return Outcomes(rewards, rewards > 0.5, lengths, lengths >= 50, **more)


def shaped(shaping, outcomes):
    return shaping.apply(outcomes.rewards, outcomes).tolist()


def test_the_baseline_is_the_mean_and_nothing_is_normalised():
    assert advantages(group([10, 0, 0, 2])).tolist() == [7, -3, -3, -1]


def test_toggle_alternates_and_begins_with_the_budget():
    found = [shaped(Toggle(period=2), group(iteration=step, budget=20)) for step in range(5)]
    tight, free = [1, 1, 0, 0], [1, 1, 1, 0]
    assert found == [tight, tight, free, free, tight]
    assert shaped(Toggle(period=None), group(iteration=7, budget=20)) == tight


def test_toggle_spares_a_group_that_mostly_fails_by_its_raw_rewards():
    assert shaped(Toggle(threshold=0.76), group(budget=5)) == [1, 1, 1, 0]
    assert shaped(Toggle(threshold=0.75), group(budget=5)) == [0, 0, 0, 0]
    both = [BudgetControl(penalty=9), Toggle(threshold=0.75)]
    assert advantages(group(budget=10), both).tolist() == [0.75, -0.25, -0.25, -0.25]


def test_a_budget_is_a_percentile_of_correct_lengths():
    assert Toggle(percentile=25).budget([50, 10, 30, 20, 40]) == 20
    assert Toggle().budget([]) == math.inf


def test_the_length_reward_never_pays_a_wrong_answer():
    assert shaped(LengthReward(weight=1), group()) == [1.5, 1.25, 0.5, 0]
    assert shaped(LengthReward(weight=2), group([0, 1, 0, 0])) == [0, 1.5, -1, 0]
    assert shaped(LengthReward(), group(lengths=[7] * 4)) == [1, 1, 1, 0]
    assert shaped(LengthReward(after=3), group(iteration=2)) == [1, 1, 1, 0]


def test_budget_control_charges_what_was_cut_short():
    assert shaped(BudgetControl(penalty=0.25), group()) == [1, 1, 0.75, 0]


@given(st.lists(st.tuples(st.sampled_from([0, 1]), st.integers(1, 60)), min_size=1, max_size=8))
def test_of_two_equal_answers_the_longer_never_gains(episodes):
    outcomes = group(*zip(*sorted(episodes), strict=True), budget=30)
    found = advantages(outcomes, [Toggle(), LengthReward(), BudgetControl()])
    assert found.sum() == pytest.approx(0, abs=1e-12)
    assert (np.diff(found)[np.diff(outcomes.rewards) == 0] <= 0).all()
