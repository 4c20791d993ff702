"""Scaling laws, and verdicts with error bars, from any trainer's results.

The modules write `import scipy`, which loads a submodule only on first use. A report imports this
package for its types, and should not wait for SciPy.
"""

from kimijax.fit.comparison.attribution import Share
from kimijax.fit.comparison.compare import Comparison, Prediction, compare
from kimijax.fit.comparison.verdict import Differences, DifferenceVerdict, Verdict
from kimijax.fit.laws.isoflop import IsoFlop, fit_isoflop
from kimijax.fit.laws.law import Forecast, Law, fit_params_tokens_law, fit_power_law
from kimijax.fit.observations import Result
from kimijax.fit.tables.table import read_table

__all__ = [
    "Comparison",
    "DifferenceVerdict",
    "Differences",
    "Forecast",
    "IsoFlop",
    "Law",
    "Prediction",
    "Result",
    "Share",
    "Verdict",
    "compare",
    "fit_isoflop",
    "fit_params_tokens_law",
    "fit_power_law",
    "read_table",
]
