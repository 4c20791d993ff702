import re

import pytest
import scipy.stats

from kimijax.errors import UserError
from kimijax.fit import Result, compare, read_table


def test_a_single_size_still_gets_an_interval_for_its_difference():
    base, new = [3.0, 3.2, 2.9], [2.9, 3.0, 2.85]
    results = [
        Result(arm, 1e9, loss, seed=seed)
        for arm, own in {"base": base, "new": new}.items()
        for seed, loss in enumerate(own)
    ]
    low, high = scipy.stats.ttest_rel(new, base).confidence_interval()
    with pytest.raises(UserError, match=re.escape(f"by -0.117 (95%: {low:+.3g} to {high:+.3g}")):
        compare(results, "base")


def test_a_refusal_still_says_which_arm_is_lower():
    flat = {"base": [3.0, 3.1, 2.9, 3.1], "new": [2.7, 2.9, 2.7, 2.8]}
    results = [
        Result(arm, 10.0**rung, loss) for arm, own in flat.items() for rung, loss in enumerate(own)
    ]
    with pytest.raises(UserError, match=r"lower loss at 4 of 4 points .* from -0\.3 to -0\.2"):
        compare(results, "base")


def test_a_unit_in_a_header_scales_bare_numbers(tmp_path):
    (tmp_path / "t.csv").write_text("Params (M),tokens,loss\n41,1e9,3.0\n1.2B,2e9,2.5\n")
    table = read_table(str(tmp_path / "t.csv"), columns={"params": "Params (M)"})
    assert [result.params for result in table.results()] == [41e6, 1.2e9]
