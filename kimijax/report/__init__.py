"""One offline HTML page for a study or a run, with its figures and tables as files beside it."""

from kimijax.report.build import Report, build_report, write_report

__all__ = ["Report", "build_report", "write_report"]
