"""Options and output that all verbs share."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kimijax.files import to_json

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A preset's name or a YAML file.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change one setting. Repeatable."),
]
DataOption = Annotated[
    list[str] | None,
    typer.Option(
        "--data",
        metavar="PATH",
        help="Text, JSON Lines or Parquet files, folders, globs or prepared shards. Repeatable.",
    ),
]
OutOption = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Where to write.")]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON object; the rest goes to standard error.")
]


def emit(result: Mapping[str, Any], summary: str, as_json: bool) -> None:
    """Print a verb's outcome, for people or for programs."""
    print(summary, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(to_json(result))
