"""Scoring the finished runs of a study at long range, for its report."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from kimijax.errors import UserError
from kimijax.report.study import read_study
from kimijax.runs.long_context import ContextScores
from kimijax.runtime import distributed

logger = logging.getLogger(__name__)


def score_study(folder: Path, score: Callable[[Path], ContextScores]) -> dict[str, ContextScores]:
    """Score each arm's largest finished runs, which the report shows. They keep their scores."""
    study = read_study(folder)
    runs = {run.folder: run for seeds in study.largest(study.finished).values() for run in seeds}
    if not runs:
        raise UserError(f"{folder} has no finished run. Score it once `kimijax ladder` has some.")
    found = {}
    for place, run in runs.items():
        logger.info("Scoring %s", study.label(run))
        path = folder / str(place)
        found[str(place)] = scores = score(path)
        distributed.on_primary(functools.partial(scores.add_to, path))
    return found
