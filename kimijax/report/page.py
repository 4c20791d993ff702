"""What a page is made of. Every string here is plain text; the template escapes it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from kimijax.report.progress import Progress
from kimijax.report.table import Table


@dataclass(frozen=True)
class Chart:
    """`name` is the stem of its files. A wide chart has a row to itself."""

    name: str
    caption: str
    svg: str
    pdf: bytes
    wide: bool = False


@dataclass(frozen=True)
class Stat:
    """A number in large type."""

    label: str
    value: str
    detail: str = ""
    outcome: str = ""


@dataclass(frozen=True)
class Point:
    """A heading with its sentences. `flagged` draws the eye to it."""

    heading: str
    lines: list[str]
    flagged: bool = False


@dataclass(frozen=True)
class Passage:
    """`image` is a `data:` URL."""

    speaker: str
    text: str
    image: str = ""


@dataclass(frozen=True)
class Transcript:
    title: str
    outcome: str
    passages: list[Passage]


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    transcripts: list[Transcript] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        title: str,
        *,
        text: str = "",
        charts: Iterable[Chart | None] = (),
        tables: Iterable[Table] = (),
        points: Iterable[Point] = (),
    ) -> Self:
        """A section without the parts that have no data."""
        return cls(
            title,
            text,
            [chart for chart in charts if chart],
            [table for table in tables if table.rows],
            [point for point in points if point.lines],
        )

    def __bool__(self) -> bool:
        return bool(self.charts or self.tables or self.points or self.transcripts)


@dataclass(frozen=True)
class Page:
    """`opening` follows the headline and the stats, with no title of its own."""

    kind: str
    name: str
    headline: str
    progress: Progress
    stats: list[Stat]
    opening: Section
    sections: list[Section]
