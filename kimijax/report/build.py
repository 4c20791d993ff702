"""From a folder to its report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kimijax.errors import UserError
from kimijax.report import output
from kimijax.report.logs import RunLog
from kimijax.report.page import Page, Section
from kimijax.report.progress import Progress
from kimijax.report.study import read_study
from kimijax.runs.long_context import ContextScores
from kimijax.storage.files import local_path


@dataclass(frozen=True)
class Report:
    """`path` is the page, and `files` are its figures and tables."""

    path: Path
    files: list[Path]
    headline: str
    lead: str
    progress: Progress

    def to_raw(self) -> dict[str, Any]:
        return {
            "report": str(self.path),
            "files": [str(file) for file in self.files],
            "headline": self.headline,
            **self.progress.to_raw(),
        }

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
    output.check(out, folder)

    from kimijax.report import canvas, run_page, study_page

    with canvas.house_style():
        page = study_page.page(read_study(folder)) if is_study else run_page.page(RunLog(folder))
        path, files = output.write(page, out)
    return Report(path, files, page.headline, page.opening.text, page.progress)


def write_report(folder: Path) -> Path:
    """Write `report.html` into a study's or a run's folder, and return its path."""
    return build_report(folder).path


def write_context_report(name: str, scores: ContextScores, out: Path) -> Path:
    """A page for one model's scores at long range, into a folder that `output.check` has passed."""
    from kimijax.report import canvas, long_context

    with canvas.house_style():
        sections = [long_context.of_model(scores, name)]
    headline = "How the model does at long range."
    page = Page("Model", name, headline, Progress({}, []), [], Section(""), sections)
    path, _ = output.write(page, out)
    scores.write(out)
    return path
