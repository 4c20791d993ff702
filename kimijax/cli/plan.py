"""`kimijax plan`: what a run or a study would cost."""

import dataclasses
from typing import Annotated

import typer

from kimijax.cli import common
from kimijax.cli.common import ConfigArgument, DataOption, JsonOption, OutOption, SetOption
from kimijax.errors import UserError

HardwareOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Compile the step for v5e-N, v5p-N, v6e-N, tpu7x-N or h100-N, and see if it fits. "
        "For a study, the step of its largest model.",
    ),
]


def plan(
    config: ConfigArgument,
    settings: SetOption = None,
    data: DataOption = None,
    out: OutOption = None,
    hardware: HardwareOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count a run's parameters and FLOPs, or a study's runs, tokens and time. Trains nothing."""
    if hardware is not None:
        common.leave_accelerators_alone()
    from kimijax.config.loading import read_config
    from kimijax.plan import counts
    from kimijax.runs.config import is_study, load_run_config

    overrides = common.overrides_from(settings, data)
    if is_study(read_config(config)):
        from kimijax.sweeps import load_study, plan_study
        from kimijax.sweeps.grid import Design

        study = load_study(config, overrides)
        cost = plan_study(study, out)
        result, summary = cost.to_raw(), cost.summary()
        if hardware is not None:
            run = max(Design(study).points.values(), key=lambda point: point.params_total).config
    elif out:
        raise UserError("--out is for a study, whose finished runs plan leaves out. Drop it.")
    else:
        run = load_run_config(config, overrides)
        size = counts.plan(run)
        result, summary = dataclasses.asdict(size), size.summary()
    if hardware is not None:
        from kimijax.train import plan_hardware

        fit = plan_hardware(run, hardware)
        result, summary = result | fit.to_raw(), f"{summary}\n{fit.summary()}"
    common.emit(result, summary, as_json)
