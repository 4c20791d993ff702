"""Studies: arms x rungs x seeds, matched in FLOPs, tuned alike and judged with error bars."""

from kimijax.sweeps.cost import StudyPlan, plan_study
from kimijax.sweeps.ladder import run_study
from kimijax.sweeps.outcome import StudyOutcome
from kimijax.sweeps.study import Study, is_study, load_study

__all__ = [
    "Study",
    "StudyOutcome",
    "StudyPlan",
    "is_study",
    "load_study",
    "plan_study",
    "run_study",
]
