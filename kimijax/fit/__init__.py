"""Scaling laws, and verdicts with error bars, from any trainer's results."""

from kimijax.fit.comparison import Comparison, Prediction, compare
from kimijax.fit.results import Result
from kimijax.fit.shares import Share
from kimijax.fit.verdict import Verdict

__all__ = ["Comparison", "Prediction", "Result", "Share", "Verdict", "compare"]
