"""`kimijax fit`: scaling laws and verdicts from any table of results."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from kimijax.cli.common import JsonOption, emit
from kimijax.errors import UserError


def fit(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="CSV, TSV or JSON Lines, a row per run.")
    ],
    baseline: Annotated[
        str | None, typer.Option(metavar="ARM", help="Judge every other arm against this one.")
    ] = None,
    law: Annotated[
        Literal["power", "params-tokens", "same-exponent", "isoflop"] | None,
        typer.Option(help="The law to fit to each arm. By default the table's columns decide."),
    ] = None,
    floor: Annotated[
        float | None, typer.Option(metavar="E", help="Pin the loss's floor; 0 for none.")
    ] = None,
    least_squares: Annotated[
        bool,
        typer.Option("--least-squares", help="Fit laws by least squares, not Huber on log loss."),
    ] = False,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=YOURS", help="Map a column, as in loss=val_bpb. Repeatable."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="TEST", help="Keep rows, as in data=c4 or 'loss<3.5'. Repeatable."),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="The decimal mark, where it is ambiguous.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit scaling laws to a table of results, or compare its arms with a baseline."""
    from kimijax.fit import read_table
    from kimijax.fit.analysis import analyse

    columns = {}
    for mapping in column or ():
        ours, equals, theirs = mapping.partition("=")
        if not equals:
            raise UserError(f"--column {mapping}: write it as ours=yours, such as loss=val_bpb.")
        columns[ours.strip()] = theirs.strip()
    path = table / "results.csv" if table.is_dir() else table
    runs = read_table(path, columns=columns, where=where or (), decimal=decimal)
    analysis = analyse(runs, baseline=baseline, law=law, floor=floor, least_squares=least_squares)
    emit(analysis.to_raw(), analysis.summary(), as_json)
