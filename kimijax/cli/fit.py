"""`kimijax fit`: scaling laws and verdicts from any table of results."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from kimijax.cli.common import JsonOption, Values, argument, emit, flag, option
from kimijax.errors import UserError


def fit(
    tables: Annotated[
        list[Path], argument("TABLE...", "CSV, TSV or JSON Lines with a row per run, or a study.")
    ],
    baseline: Annotated[
        str | None, option("ARM", "Judge every other arm against this one.")
    ] = None,
    law: Annotated[
        Literal["power", "params-tokens", "same-exponent", "isoflop"] | None,
        typer.Option(help="The law to fit to each arm. By default the table's columns decide."),
    ] = None,
    predict: Annotated[
        Values, option("SIZE", "Predict at params=13B,tokens=5T or flops=1e21. Repeatable.")
    ] = None,
    floor: Annotated[float | None, option("E", "Pin the irreducible loss; 0 for none.")] = None,
    least_squares: Annotated[
        bool, flag("--least-squares", "Fit laws by least squares, not Huber on log loss.")
    ] = False,
    column: Annotated[
        Values, option("OURS=YOURS", "Map a column, as in loss=val_bpb. Repeatable.")
    ] = None,
    where: Annotated[
        Values, option("TEST", "Keep rows, as in data=c4 or 'loss<3.5'. Repeatable.")
    ] = None,
    best_of: Annotated[
        Values, option("COLUMN", "Keep the best value of a swept setting. Repeatable.")
    ] = None,
    ignore: Annotated[
        Values, option("COLUMN", "Pool runs that differ in this column. Repeatable.")
    ] = None,
    higher_is_better: Annotated[
        bool | None,
        typer.Option(
            "--higher-is-better/--lower-is-better",
            help="Whether the measure is a score from 0 to 1, such as an accuracy, or a loss.",
            show_default=False,
        ),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="The decimal mark, where it is ambiguous.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit scaling laws to tables of results, or compare their arms with a baseline."""
    from kimijax.display.progress import ProgressBar
    from kimijax.fit import read_table
    from kimijax.fit.analysis import analyse, parse_target

    columns = {}
    for mapping in column or ():
        ours, equals, theirs = mapping.partition("=")
        if not equals:
            raise UserError(f"--column {mapping}: write it as ours=yours, such as loss=val_bpb.")
        columns[ours.strip()] = theirs.strip()
    targets = [parse_target(text) for text in predict or ()]
    with ProgressBar("Reading") as bar:
        table = read_table(
            *tables,
            columns=columns,
            where=where or (),
            ignore=ignore or (),
            best_of=best_of or (),
            decimal=decimal,
            higher_is_better=higher_is_better,
        )
        analysis = analyse(
            table,
            baseline=baseline,
            law=law,
            floor=floor,
            least_squares=least_squares,
            targets=targets,
            progress=bar.update,
        )
    emit(analysis.to_raw(), analysis.summary(), as_json)
