"""Writing a page and the files beside it, without touching anything that is not the report's."""

import re
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from kimijax.errors import UserError
from kimijax.report.page import Page
from kimijax.storage.files import is_vacant, write_atomic
from kimijax.storage.integrity import read_record, write_record
from kimijax.storage.text import read_text

_PAGE = "report.html"
_FILES = "report"
_INDEX = ".index.json"
_VERSION = 1
_SIGNATURE = '<meta name="generator" content="kimijax">'


def check(out: Path, source: Path) -> None:
    """Refuse a place where the report would replace anything but an earlier report."""
    page, files = out / _PAGE, out / _FILES
    if out.is_file() or (out.suffix == ".html" and not out.exists()):
        raise UserError(f"--out {out}: give a folder. The page in it is named {_PAGE}.")
    holds_results = (out / "study.json").exists() or (out / "run.json").exists()
    if holds_results and not (source.exists() and out.samefile(source)):
        raise UserError(f"{out} belongs to another study or run. Choose another with --out.")
    for path, foreign in (
        (page, page.exists() and _SIGNATURE not in read_text(page)),
        (files, not is_vacant(files) and not (files / _INDEX).exists()),
    ):
        if foreign:
            raise UserError(
                f"{path} was not written by kimijax. Move it, or choose another folder with --out."
            )


def write(page: Page, out: Path) -> tuple[Path, list[Path]]:
    """Write the figures and tables, then the page. Those of an earlier report are removed."""
    contents: dict[str, str | bytes] = {}
    for section in [page.opening, *page.sections]:
        for chart in section.charts:
            contents |= {f"{chart.name}.svg": chart.svg, f"{chart.name}.pdf": chart.pdf}
        for table in section.tables:
            contents |= {f"{table.name}.md": table.markdown(), f"{table.name}.tex": table.latex()}
    html = _html(page)

    folder = out / _FILES
    index = folder / _INDEX
    earlier = read_record(index, version=_VERSION).get("files", []) if index.exists() else []
    for stale in {Path(name).name for name in earlier} - contents.keys():
        (folder / stale).unlink(missing_ok=True)
    write_record(index, {"files": list(contents)}, version=_VERSION)
    for name, content in contents.items():
        write_atomic(folder / name, content)
    write_atomic(out / _PAGE, html.encode(errors="replace"))
    return out / _PAGE, [folder / name for name in contents]


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kimijax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["inline"] = _inline
    return environment


def _html(page: Page) -> str:
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    return templates().get_template("page.html").render(page=page, written=written, files=_FILES)


def _inline(svg: str) -> str:
    """An SVG file as part of a page: no prolog, and no ids that another figure also has."""
    element = re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2)
    return re.sub(r'<g id="[^"]*"', "<g", element)
