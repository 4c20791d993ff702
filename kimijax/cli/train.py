"""`kimijax train`: run or resume one run."""

import dataclasses
import sys
from pathlib import Path

from kimijax.cli import common, processes
from kimijax.cli.common import ConfigArgument, DataOption, JsonOption, RunOutOption, SetOption


def train(
    config: ConfigArgument,
    settings: SetOption = None,
    data: DataOption = None,
    out: RunOutOption = None,
    coordinator: processes.CoordinatorOption = None,
    process_count: processes.ProcessesOption = None,
    process_id: processes.ProcessIdOption = None,
    discover: processes.DistributedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run or resume one run. It goes into runs/NAME unless --out says otherwise."""
    from kimijax import train as training
    from kimijax.runtime import distributed
    from kimijax.runtime.process import reuse_cpu_memory

    reuse_cpu_memory()
    out = out or str(Path("runs", Path(config).stem))
    with common.resumable(), processes.joined(coordinator, process_count, process_id, discover):
        with distributed.sync_errors():
            run = training.load_run_config(config, common.overrides_from(settings, data))
            sets = training.eval_sets(run)
        record = training.train(run, out)
    scores = {}
    if record.status == "finished":
        stored, outcome = training.RunFolder(out).scores(), f"held-out {record.scores()}"
        scores = {name: stored.get(each.fingerprint, {}) for name, each in sets.items()}
    else:
        outcome = f"{record.reason}. Lower optimizer.lr or warm up for longer, in a new --out"
    summary = f"{out}: {record.status} at step {record.step}: {outcome}"
    for name, metrics in scores.items():
        summary += f"\n{name}: " + ", ".join(f"{key} {x:.4f}" for key, x in metrics.items())
    if distributed.is_primary():
        common.emit({"out": out, **dataclasses.asdict(record), "eval": scores}, summary, as_json)
    if record.status != "finished":
        sys.exit(1)
