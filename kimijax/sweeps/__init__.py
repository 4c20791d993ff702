"""Studies: arms x rungs x seeds, matched in FLOPs, tuned alike and judged with error bars."""

from kimijax.launch.local import LocalConfig
from kimijax.launch.slurm.submit import SlurmConfig
from kimijax.sweeps.config import Study, is_study, load_study
from kimijax.sweeps.cost import StudyPlan, plan_study
from kimijax.sweeps.outcome import StudyOutcome
from kimijax.sweeps.scheduler import next_commands, run_study

__all__ = [
    "LocalConfig",
    "SlurmConfig",
    "Study",
    "StudyOutcome",
    "StudyPlan",
    "is_study",
    "load_study",
    "next_commands",
    "plan_study",
    "run_study",
]
