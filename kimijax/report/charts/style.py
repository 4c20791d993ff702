"""The style that all charts share, and their rendering as SVG and PDF."""

import contextlib
import functools
import io
import math
import string
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import matplotlib as mpl
import matplotlib.style
import numpy as np
from fontTools import subset
from fontTools.ttLib import TTFont
from matplotlib import font_manager, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from kimijax.config.base import digest
from kimijax.display import formatting
from kimijax.errors import warn_once
from kimijax.report.html import Chart
from kimijax.results.study import StudyResults
from kimijax.storage.files import write_atomic

INK, MUTED, FAINT = "#1f2933", "#5f6b78", "#e6e9ed"
HALF, FULL = (4.7, 3.2), (6.8, 4.1)
"""The sizes in inches of a chart that shares its row, and of one that does not."""

# Okabe and Ito's palette, which stays distinct under colour blindness, with its yellow darkened.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c7a00")
_MARKERS = "osD^vPX<>"
DASHES = ("-", "--", "-.", ":")
_FONT = "DejaVu Sans"
_COMMON_CHARACTERS = f"{string.printable}{formatting.TIMES}\N{MINUS SIGN}⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
_STYLE = Path(__file__).parents[1] / "templates/charts.mplstyle"
_METRICS = {
    "loss": "Held-out loss (nats per token)",
    "bits_per_byte": "Held-out bits per byte",
    "accuracy": "Held-out accuracy",
    "common_loss": "Loss on the common text (nats per token)",
    "common_bits_per_byte": "Bits per byte on the common text",
}
COMPUTE = "Training compute (FLOPs)"
MOST_ARMS = 6
"""Charts that show one arm each are drawn for this many arms."""

T = TypeVar("T")
Legend = dict[str, Artist]


@dataclass(frozen=True)
class Pen:
    """A pen is the colour, marker and dashes with which one arm is drawn in every chart."""

    colour: Any
    marker: str = "o"
    dashes: str = "-"

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.dashes}

    @property
    def dots(self) -> dict[str, Any]:
        edge = {"markeredgecolor": "white", "markeredgewidth": 0.5}
        return {"color": self.colour, "marker": self.marker, "linestyle": "", **edge}

    @property
    def dotted_line(self) -> dict[str, Any]:
        return self.dots | self.line

    def handle(self, *, marker: bool = True) -> Line2D:
        return Line2D([], [], **(self.dotted_line if marker else self.line))


def arm_pens(arms: Sequence[str]) -> dict[str, Pen]:
    """Return a pen for each arm. The first is the baseline, which is grey."""
    pens = {arms[0]: Pen("#4d5560")}
    for index, arm in enumerate(arms[1:]):
        lap, colour = divmod(index, len(COLOURS))
        marker = _MARKERS[(index + 1) % len(_MARKERS)]
        pens[arm] = Pen(COLOURS[colour], marker, DASHES[lap % len(DASHES)])
    return pens


def metric_label(study: StudyResults) -> str:
    return _METRICS.get(study.verdict.metric, study.verdict.metric)


def shades(groups: Mapping[Any, T]) -> Iterator[tuple[Any, T, Pen]]:
    """Yield each group of an ordered quantity, such as size, with a pen along a colour map."""
    for index, (key, group) in enumerate(groups.items()):
        yield key, group, Pen(mpl.colormaps["viridis"](0.85 * index / max(len(groups) - 1, 1)))


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Draw the same whatever the user's matplotlibrc says, and leave their settings alone."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def wrapped(name: str, width: int = 36) -> str:
    """Wrap a user's name for something into lines, without its control characters."""
    printable = "".join(" " if unicodedata.category(c) in ("Cc", "Cs") else c for c in name)
    return textwrap.fill(printable, width, max_lines=4, placeholder="\N{HORIZONTAL ELLIPSIS}")


def new_axes(title: str, x: str, y: str, size: tuple[float, float] = HALF) -> Axes:
    axes = Figure(figsize=size, layout="constrained").subplots()
    axes.set(title=wrapped(title, int(size[0] * 9)), xlabel=x, ylabel=y)
    return axes


def whole_numbers(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def percent_axis(axes: Axes, *, whole: bool = False) -> None:
    """Label the y axis in percent, and show the `whole` range from 0 to 100 if asked."""
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    if whole:
        axes.set_ylim(-0.03, 1.03)


def round_ticks(low: float, high: float, most: int = 8) -> list[float]:
    """Return a few round values for a log axis, however little or much it spans."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for coefficients in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
        candidates = (float(f"{each}e{power}") for power in powers for each in coefficients)
        ticks = [tick for tick in candidates if low <= tick <= high]
        if len(ticks) >= max(most // 2, 2) and high > 3 * low:
            return ticks[:: math.ceil(len(ticks) / most)]
    even = ticker.MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [float(f"{tick:.12g}") for tick in even if low <= tick <= high]


def log_axis(
    axes: Axes, which: str, label: Callable[[float], str] | None = None, *, most: int = 8
) -> None:
    """Make the "x" or "y" axis logarithmic, if the data drawn so far are all positive."""
    if getattr(axes.dataLim, f"{which}min") <= 0:
        return
    axes.set(**{f"{which}scale": "log"})
    low, high = getattr(axes, f"get_{which}lim")()
    ticks = round_ticks(low, high, most)
    labels = [label(tick) for tick in ticks] if label else _decimals(ticks)
    axis: Axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(ticker.FixedLocator(ticks))
    axis.set_major_formatter(ticker.FixedFormatter(labels))
    axis.set_minor_locator(ticker.NullLocator())


def _decimals(ticks: list[float]) -> list[str]:
    """Format ticks, with as many decimals in each if they are close: 2.0 beside 1.8."""
    labels = [f"{tick:g}" for tick in ticks]
    if not ticks or ticks[-1] > 4 * ticks[0] or "e" in "".join(labels):
        return labels
    places = max(len(label.partition(".")[2]) for label in labels)
    return [f"{tick:.{places}f}" for tick in ticks]


def legend(axes: Axes, entries: Mapping[str, Artist], *, inside: bool = False) -> None:
    """Name the lines in a free part of the chart, or else below it; the figure grows to fit."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    labels = ["\n".join(wrapped(line, 52) for line in label.split("\n")) for label in entries]
    # Some versions of matplotlib drop a label that starts with an underscore, so they come later.
    handles, blanks = list(entries.values()), ["-"] * len(labels)
    if inside:
        backing = {"frameon": True, "framealpha": 0.9, "edgecolor": FAINT, "borderpad": 0.7}
        drawn = axes.legend(handles, blanks, loc="best", labelspacing=0.7, **backing)
    else:
        longest = max(len(line) for label in labels for line in label.split("\n"))
        columns = max(1, min(len(labels), int(figure.get_figwidth() / (0.65 + 0.075 * longest))))
        drawn = figure.legend(handles, blanks, loc="outside lower center", ncols=columns)
        lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
        figure.set_figheight(figure.get_figheight() + 0.19 * lines)
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set_text(label)


def chart(axes: Axes, name: str, caption: str, entries: Mapping[str, Artist] = {}) -> Chart:
    """Add a legend of any `entries`, lay the figure out once, and render it in both formats."""
    if entries:
        legend(axes, entries)
    figure = axes.figure
    assert isinstance(figure, Figure)
    for text in figure.findobj(Text):
        if text.get_fontweight() == "normal" and not text.get_text().strip(_COMMON_CHARACTERS):
            text.get_fontproperties().set_file(_small_font())
        elif fallbacks := {_font_with(c) for c in text.get_text() if not c.isascii()} - {_FONT}:
            text.set_fontfamily(["sans-serif", *sorted(fallbacks)])
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    svg, pdf = io.StringIO(), io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": name}):
        undated = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(svg, format="svg", metadata=undated)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Chart(name, caption, svg.getvalue(), pdf.getvalue(), figure.get_figwidth() > HALF[0])


@functools.cache
def _small_font() -> str:
    """Return a cached subset of the font, which is several times faster to lay out and embed."""
    path = Path(mpl.get_cachedir(), f"kimijax-{digest([mpl.__version__, _COMMON_CHARACTERS])}.ttf")
    try:
        font_manager.get_font(path)
    except (OSError, RuntimeError):
        dropped = ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
        subsetter = subset.Subsetter(subset.Options(drop_tables=dropped, legacy_kern=True))
        subsetter.populate(text=_COMMON_CHARACTERS)
        with TTFont(str(font_manager.findfont(_FONT)), recalcTimestamp=False) as font:
            subsetter.subset(font)
            font.save(content := io.BytesIO())
        write_atomic(path, content.getvalue())
    return str(path)


@functools.cache
def _font_with(character: str) -> str:
    """Return an installed family that has this character, since a PDF cannot find its own."""
    fonts = [font for font in font_manager.fontManager.ttflist if "Last" not in font.name]
    for font in sorted(fonts, key=lambda font: (font.name != _FONT, font.style != "normal")):
        with contextlib.suppress(OSError, RuntimeError):
            if font_manager.get_font(font.fname).get_char_index(ord(character)):
                return font.name
    warn_once(
        "warning: no installed font has all the characters in these names, so the PDF figures "
        "show boxes for some. The page and the SVG figures hold the text itself."
    )
    return _FONT


def heat_map(axes: Axes, values: np.ndarray, colours: str, top: float, label: str) -> None:
    """Draw a matrix, with colours for the values from 0 to `top`."""
    image = axes.imshow(values, colours, vmin=0, vmax=top, aspect="auto", interpolation="none")
    extend = "max" if (values > top).any() else "neither"
    bar = axes.figure.colorbar(image, label=label, extend=extend, aspect=16)
    bar.outline.set_visible(False)  # type: ignore[operator]
    axes.grid(visible=False)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
