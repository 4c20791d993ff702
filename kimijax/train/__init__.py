"""One trainer for every run: its config, its folder, its cost and its loop."""

from kimijax.evaluate.sets import EvalSet, eval_sets, on_one_yardstick
from kimijax.plan.counts import Plan, plan
from kimijax.runs.config import RunConfig, load_run_config
from kimijax.runs.folder import RunFolder
from kimijax.runs.schema import RunRecord
from kimijax.train.hardware_plan import HardwarePlan, plan_hardware
from kimijax.train.loop import train

__all__ = [
    "EvalSet",
    "HardwarePlan",
    "Plan",
    "RunConfig",
    "RunFolder",
    "RunRecord",
    "eval_sets",
    "load_run_config",
    "on_one_yardstick",
    "plan",
    "plan_hardware",
    "train",
]
