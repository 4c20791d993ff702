"""The parts of a page, and its rendering. Every string is plain text, which Jinja escapes."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jinja2

from kimijax.display.table import TextTable
from kimijax.results.study import Progress


class Chart(NamedTuple):
    """A rendered figure. `name` names its files, and a `wide` one has a row to itself."""

    name: str
    caption: str
    svg: str
    pdf: bytes
    wide: bool = False


class Highlight(NamedTuple):
    """A highlight is a number in large type at the top of the page."""

    label: str
    value: str
    detail: str = ""
    outcome: str = ""


class Note(NamedTuple):
    """A note is a heading with its sentences. One that is `flagged` is coloured."""

    heading: str
    lines: list[str]
    flagged: bool = False


class Passage(NamedTuple):
    """A passage is part of a message. Its `image` is a `data:` URL."""

    speaker: str
    text: str
    image: str = ""


class Transcript(NamedTuple):
    title: str
    outcome: str
    passages: list[Passage]


class Section:
    """A section keeps only those of its parts that have data, and is false if none has."""

    def __init__(
        self,
        title: str,
        text: str = "",
        charts: Iterable[Chart | None] = (),
        tables: Iterable[TextTable] = (),
        notes: Iterable[Note] = (),
        transcripts: Iterable[Transcript] = (),
    ) -> None:
        self.title, self.text, self.transcripts = title, text, list(transcripts)
        self.charts = [chart for chart in charts if chart]
        self.tables = [table for table in tables if table.rows]
        self.notes = [note for note in notes if note.lines]

    def __bool__(self) -> bool:
        return bool(self.charts or self.tables or self.notes or self.transcripts)


class Page(NamedTuple):
    """A page's `opening` follows its headline and highlights, with no title of its own."""

    kind: str
    name: str
    headline: str
    progress: Progress
    highlights: list[Highlight]
    opening: Section
    sections: list[Section]


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kimijax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["inline"] = _inline
    return environment.get_template(template).render(values).encode(errors="replace")


def _inline(svg: str) -> str:
    """Strip an SVG file of its prolog, and of the ids that another figure of the page also has."""
    element = re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2)
    return re.sub(r'<g id="[^"]*"', "<g", element)
