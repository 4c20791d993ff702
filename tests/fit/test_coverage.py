import math

import pytest

from tests.fit.simulate import WORLDS, measure

CHECKED = ["main", "a seed's luck differs by arm", "best rates scale differently"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("world", CHECKED)
def test_intervals_hold_the_truth_and_still_find_a_gain(world):
    found = measure(WORLDS[world], 1000, stream=list(WORLDS).index(world))
    assert min(found["multiplier"], found["trend"], found["power"]) >= 0.92
    assert found["false verdicts with one seed"] <= 0.07


@pytest.mark.slow
@pytest.mark.parametrize("world", CHECKED)
def test_a_small_sample_agrees_with_the_nominal_coverage(world):
    studies = 120
    margin = 2.5 * math.sqrt(0.95 * 0.05 / studies)
    found = measure(WORLDS[world], studies, stream=list(WORLDS).index(world))
    assert min(found["multiplier"], found["trend"], found["power"]) >= 0.95 - margin
    assert found["false verdicts with one seed"] <= 0.05 + margin
