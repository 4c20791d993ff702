"""`kimijax plan`: what a run or a study would cost."""

import dataclasses

from kimijax.cli import common
from kimijax.cli.common import ConfigArgument, DataOption, JsonOption, OutOption, SetOption


def plan(
    config: ConfigArgument,
    settings: SetOption = None,
    data: DataOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count a run's parameters and FLOPs, or a study's runs, tokens and time. Trains nothing."""
    from kimijax import sweeps, train
    from kimijax.config import read_config

    overrides = common.overrides_from(settings, data)
    if sweeps.is_study(read_config(config)):
        cost = sweeps.plan_study(sweeps.load_study(config, overrides), out)
        common.emit(cost.to_raw(), cost.summary(), as_json)
    else:
        size = train.plan(train.load_run_config(config, overrides))
        common.emit(dataclasses.asdict(size), size.summary(), as_json)
