"""`kimijax ladder`: run or resume a study, fit it and write the report."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimijax.cli import common
from kimijax.cli.common import ConfigArgument, DataOption, JsonOption, OutOption, SetOption
from kimijax.errors import UserError
from kimijax.storage.files import to_json

if TYPE_CHECKING:
    from kimijax.sweeps import StudyOutcome

ClusterOption = Annotated[
    Path | None,
    typer.Option("--cluster", metavar="FILE", help="A YAML file that says where the runs train."),
]
CommandsOption = Annotated[
    bool,
    typer.Option("--commands", help="Print the next runs' commands, for any other scheduler."),
]


def ladder(
    config: ConfigArgument,
    settings: SetOption = None,
    data: DataOption = None,
    out: OutOption = None,
    cluster: ClusterOption = None,
    commands: CommandsOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run or resume a study (arms x rungs x seeds), fit it and write the report."""
    if commands and cluster:
        raise UserError("--commands leaves the launching to you. Drop it to train on --cluster.")
    common.leave_accelerators_alone()
    from kimijax.report import write_report
    from kimijax.sweeps import load_study, next_commands, run_study

    study = load_study(config, common.overrides_from(settings, data), cluster)
    if commands:
        _print_commands(*next_commands(study, out), as_json)
        return

    with common.resumable():
        outcome = run_study(study, out)
    common.emit(outcome.to_raw(), outcome.summary(), as_json)
    print(f"Report: {write_report(outcome.folder)}", file=sys.stderr if as_json else sys.stdout)
    if outcome.failures:
        sys.exit(f"error: {len(outcome.failures)} of the runs failed. The same command retries.")


def _print_commands(commands: list[str], outcome: "StudyOutcome", as_json: bool) -> None:
    """Print the commands, and nothing else, to standard output, which may be piped to a shell."""
    from kimijax.report import write_report

    if as_json:
        print(to_json({"commands": commands, **outcome.to_raw()}))
    else:
        sys.stdout.writelines(f"{command}\n" for command in commands)
    if commands:
        note = f"Run these in {Path.cwd()}, in any order or all at once. Then repeat this command."
    else:
        note = f"{outcome.summary()}\nReport: {write_report(outcome.folder)}"
    print(note, file=sys.stderr)
