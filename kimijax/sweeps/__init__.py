"""Studies: arms x rungs x seeds, matched in FLOPs, tuned alike and judged with error bars."""

from kimijax.runs.config import is_study
from kimijax.sweeps.analysis import StudyOutcome
from kimijax.sweeps.config import Study, load_study
from kimijax.sweeps.cost import StudyPlan, plan_study
from kimijax.sweeps.scheduler import next_commands, run_study

__all__ = [
    "Study",
    "StudyOutcome",
    "StudyPlan",
    "is_study",
    "load_study",
    "next_commands",
    "plan_study",
    "run_study",
]
