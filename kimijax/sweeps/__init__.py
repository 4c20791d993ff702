"""Studies: arms x rungs x seeds, matched in FLOPs, tuned alike and judged with error bars."""

from kimijax.sweeps.cost import StudyPlan, plan_study
from kimijax.sweeps.ladder import next_commands, run_study
from kimijax.sweeps.local import LocalConfig
from kimijax.sweeps.outcome import StudyOutcome
from kimijax.sweeps.slurm import SlurmConfig
from kimijax.sweeps.study import Study, is_study, load_study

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
