"""`kimijax ladder`: run or resume a study, fit it and write the report."""

import sys

from kimijax.cli import common
from kimijax.cli.common import ConfigArgument, DataOption, JsonOption, OutOption, SetOption


def ladder(
    config: ConfigArgument,
    settings: SetOption = None,
    data: DataOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run or resume a study (arms x rungs x seeds), fit it and write the report."""
    common.leave_accelerators_alone()
    from kimijax.sweeps import load_study, run_study

    study = load_study(config, common.overrides_from(settings, data))

    with common.resumable():
        outcome = run_study(study, out)
    common.emit(outcome.to_raw(), outcome.summary(), as_json)

    from kimijax.report import write_report

    print(f"Report: {write_report(outcome.folder)}", file=sys.stderr if as_json else sys.stdout)
    if outcome.failures:
        sys.exit(f"error: {len(outcome.failures)} of the runs failed. The same command retries.")
