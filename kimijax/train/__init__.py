"""One trainer for every run: its config, its folder, its cost and its loop."""

from kimijax.train.config import RunConfig, load_run_config
from kimijax.train.folder import RunFolder, RunRecord
from kimijax.train.hardware import HardwarePlan, plan_hardware
from kimijax.train.loop import train
from kimijax.train.planning import Plan, plan

__all__ = [
    "HardwarePlan",
    "Plan",
    "RunConfig",
    "RunFolder",
    "RunRecord",
    "load_run_config",
    "plan",
    "plan_hardware",
    "train",
]
