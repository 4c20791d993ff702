"""`kimijax report`: rebuild a study's or a run's report, and show how far it has got."""

import gc
from typing import Annotated

import typer

from kimijax.cli.common import JsonOption, OutOption, emit


def report(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A study's or a run's folder.")],
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild a study's or a run's report; show progress while it is running."""
    gc.disable()  # Collecting takes a sixth of this command's time, and frees next to nothing.
    try:
        from kimijax.report import build_report

        built = build_report(folder, out)
    finally:
        gc.freeze()
        gc.enable()
    emit(built.to_raw(), built.summary(), as_json)
