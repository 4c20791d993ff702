import json
import shutil
from html.parser import HTMLParser

import pytest

from kimijax.report import build_report
from kimijax.report.charts import style
from kimijax.report.html import Chart
from tests.report.simulate import KIMI, simulate

ODD_NAME = "_k<b>$\\frac{$ 5%|é注"


class Html(HTMLParser):
    """A page as a browser would parse it."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.headings = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)
        self.ids = [attributes["id"] for _, attributes in self.tags if "id" in attributes]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)
            if self.tags[-1][0] == "h2":
                self.headings.append(data)


@pytest.fixture(scope="session")
def html():
    return Html


@pytest.fixture(scope="session")
def odd_name():
    return ODD_NAME


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Two arms, with a search in which one rate diverges, a failed run and a held-out rung."""

    def fate(config):
        if config.optimizer.kind != "adamw":
            return None
        if config.seed == 1 and config.model.width == 48:
            return "failed"
        return "diverged" if config.optimizer.lr > 0.02 else None

    settings = {
        "notes": "<script>alert(1)</script> & {{ 1 + 1 }}",
        "arms": {"plain": {}, ODD_NAME: KIMI},
        "rungs": [32, 48, 64, 96],
        "seeds": 2,
        "tuning": {"rates": [0.002, 0.004, 0.03], "rungs": 1},
        "hold_out": True,
    }
    return simulate(tmp_path_factory.mktemp("report") / "study", settings, fate)


@pytest.fixture(scope="session")
def report(study):
    return build_report(study, study.with_name("out"))


@pytest.fixture
def copy(study, tmp_path):
    ignore = shutil.ignore_patterns("report", "report.html")
    return shutil.copytree(study, tmp_path / "study", ignore=ignore)


@pytest.fixture
def drawn(monkeypatch):
    """Each chart's axes by name. Skipping the rendering saves most of a report's time."""
    charts = {}

    def chart(axes, name, caption, entries=()):
        charts[name] = axes
        return Chart(name, caption, "<svg></svg>", b"")

    monkeypatch.setattr(style, "chart", chart)
    return charts


@pytest.fixture(scope="session")
def edit():
    def edit(path, change):
        content = json.loads(path.read_text())
        content.pop("checksum", None)
        change(content)
        path.write_text(json.dumps(content))

    return edit
