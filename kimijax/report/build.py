"""Builds the report of a folder, and writes it without touching any file that is not its own."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kimijax.errors import UserError
from kimijax.report.html import Page, Section, render
from kimijax.results.run_log import RunLog
from kimijax.results.study import Progress, read_study
from kimijax.runs.long_context import FILE, ContextScores
from kimijax.storage.files import is_vacant, local_path, write_atomic
from kimijax.storage.integrity import read_record, write_record

_PAGE = "report.html"
_FILES = "report"
_INDEX = ".index.json"
_VERSION = 1
_SIGNATURE = b'<meta name="generator" content="kimijax">'


@dataclass(frozen=True)
class Report:
    """A written report. `path` is its page, and `files` are its figures and tables."""

    path: Path
    files: list[Path]
    headline: str
    lead: str
    progress: Progress

    def to_raw(self) -> dict[str, Any]:
        paths = {"report": str(self.path), "files": [str(file) for file in self.files]}
        return {**paths, "headline": self.headline, **self.progress.to_raw()}

    def summary(self) -> str:
        lines = [self.headline, self.lead, *self.progress.lines(), f"Report: {self.path}"]
        return "\n".join(filter(None, lines))


def build_report(folder: str | Path, out: str | Path | None = None) -> Report:
    """Report on a study or a run as it stands, into `out` or else into its own folder.

    It takes no lock and runs no plugin, so it is safe on a folder that is in use or not yours.
    """
    folder = local_path(folder, "the folder to report on")
    is_study = (folder / "study.json").is_file()
    if not is_study and not (folder / "run.json").is_file():
        raise UserError(
            f"{folder} holds neither a study (study.json) nor a run (run.json). "
            "Give the folder that `kimijax ladder` or `kimijax train` wrote."
        )
    out = folder if out is None else local_path(out, "a report")
    check_destination(out, folder)

    from kimijax.report import run_page, study_page  # Only drawing waits for matplotlib.
    from kimijax.report.charts import style

    with style.house_style():
        page = study_page.page(read_study(folder)) if is_study else run_page.page(RunLog(folder))
        path, files = _write(page, out)
    return Report(path, files, page.headline, page.opening.text, page.progress)


def write_report(folder: Path) -> Path:
    """Write `report.html` into a study's or a run's folder, and return its path."""
    return build_report(folder).path


def write_context_report(name: str, scores: ContextScores, out: Path) -> Path:
    """Write a page of one model's long-range scores, into a folder that has been checked."""
    from kimijax.report import long_context
    from kimijax.report.charts import style

    with style.house_style():
        sections = [long_context.of_model(scores, name)]
    headline = "How the model does at long range."
    page = Page("Model", name, headline, Progress({}, []), [], Section(""), sections)
    path, _ = _write(page, out)
    scores.write(out / FILE)
    return path


def check_destination(out: Path, source: Path) -> None:
    """Refuse a place where the report would replace anything but an earlier report."""
    page, files = out / _PAGE, out / _FILES
    if out.is_file() or (out.suffix == ".html" and not out.exists()):
        raise UserError(f"--out {out}: give a folder. The page in it is named {_PAGE}.")
    holds_results = (out / "study.json").exists() or (out / "run.json").exists()
    if holds_results and not (source.exists() and out.samefile(source)):
        raise UserError(f"{out} belongs to another study or run. Choose another with --out.")
    for path, foreign in (
        (page, page.exists() and _SIGNATURE not in page.read_bytes()),
        (files, not is_vacant(files) and not (files / _INDEX).exists()),
    ):
        if foreign:
            raise UserError(
                f"{path} was not written by kimijax. Move it, or choose another folder with --out."
            )


def _write(page: Page, out: Path) -> tuple[Path, list[Path]]:
    """Write the figures and tables, then the page. Those of an earlier report are removed."""
    contents: dict[str, str | bytes] = {}
    for section in [page.opening, *page.sections]:
        for chart in section.charts:
            contents |= {f"{chart.name}.svg": chart.svg, f"{chart.name}.pdf": chart.pdf}
        for table in section.tables:
            contents |= {f"{table.name}.md": table.markdown(), f"{table.name}.tex": table.latex()}
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    html = render("page.html", page=page, written=written, files=_FILES)

    folder = out / _FILES
    index = folder / _INDEX
    earlier = read_record(index, version=_VERSION).get("files", []) if index.exists() else []
    for stale in {Path(name).name for name in earlier} - contents.keys():
        (folder / stale).unlink(missing_ok=True)
    write_record(index, {"files": list(contents)}, version=_VERSION)
    for name, content in contents.items():
        write_atomic(folder / name, content)
    write_atomic(out / _PAGE, html)
    return out / _PAGE, [folder / name for name in contents]
