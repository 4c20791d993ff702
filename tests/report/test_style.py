import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimijax.display import formatting
from kimijax.report.charts import style
from kimijax.report.charts.training import pooled


@settings(derandomize=True, deadline=None)
@given(st.floats(-6, 24), st.floats(0.005, 12), st.sampled_from([3, 4, 6, 8]))
def test_a_log_axis_of_any_span_has_a_few_ticks_with_distinct_labels(start, decades, most):
    low, high = 10**start, 10 ** (start + decades)
    ticks = style.round_ticks(low, high, most)
    assert 2 <= len(ticks) <= most + 1
    assert low <= ticks[0] and ticks[-1] <= high
    assert len(set(map(formatting.scientific, ticks))) == len(ticks)


def test_twenty_arms_differ_as_lines_and_as_markers():
    pens = style.arm_pens([f"arm {number}" for number in range(20)]).values()
    assert len({(pen.colour, pen.dashes) for pen in pens}) == 20
    assert len({(pen.colour, pen.marker) for pen in pens}) == 20


def test_control_characters_and_long_names_leave_a_valid_figure():
    with style.house_style():
        axes = style.new_axes("a\x01b", "x", "y")
        style.legend(axes, {"$\x00$": style.Pen("k").handle(), "w" * 500: style.Pen("r").handle()})
        chart = style.chart(axes, "odd", "")
    texts = [text.text for text in ElementTree.fromstring(chart.svg).findall(".//{*}text")]
    assert {"a b", "$ $"} <= set(texts)
    assert axes.get_position().height > 0.4


def test_an_axis_with_values_below_zero_stays_linear():
    axes = style.new_axes("t", "x", "y")
    axes.plot([1, 2], [-1, 1])
    style.log_axis(axes, "y")
    assert axes.get_yscale() == "linear"


def test_a_spike_survives_the_thinning_of_a_long_run():
    values = np.ones(100_000)
    values[54_321] = 900
    steps, thinned = pooled(np.arange(100_000.0), values, np.max)
    assert len(steps) <= 120 and thinned.max() == 900
    assert steps[thinned.argmax()] == pytest.approx(54_321, abs=500)


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (formatting.compact, 999_999, "1M"),
        (formatting.compact, 1.026e12, "1.03T"),
        (formatting.compact, 0, "0"),
        (formatting.scientific, 1e12, "10¹²"),
        (formatting.scientific, 2.5e-4, f"2.5{formatting.TIMES}10⁻⁴"),
        (formatting.factor, 0.996, f"0.996{formatting.TIMES}"),
        (formatting.factor, 3e8, f"over 999{formatting.TIMES}"),
        (formatting.duration, 7200, "2.0 h"),
    ],
)
def test_numbers_in_words(write, value, text):
    assert write(value) == text


@pytest.mark.slow
def test_the_cached_font_is_rebuilt_if_damaged(tmp_path):
    def draw():
        script = (
            "import sys; from kimijax.report.charts import style\n"
            "with style.house_style():\n"
            "    chart = style.chart(style.new_axes('Loss', 'x', 'y'), 'loss', '')\n"
            "sys.stdout.buffer.write(chart.pdf)"
        )
        env = os.environ | {"MPLCONFIGDIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", script], env=env)

    first = draw()
    [font] = tmp_path.glob("kimijax-*.ttf")
    font.write_bytes(font.read_bytes()[:100])
    assert draw() == first and b"DejaVuSans" in first
