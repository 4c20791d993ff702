"""The laws that only some designs support: L(N, D), and the best size for each budget."""

from collections.abc import Callable
from typing import Any

from kimijax.errors import UserError
from kimijax.fit import IsoFlop, Law, Result, fit_isoflop, fit_params_tokens_law
from kimijax.sweeps.grid import Design
from kimijax.sweeps.runs import Run


def size_and_data(design: Design, found: dict[Run, Result]) -> dict[str, dict[str, Any]]:
    """With one budget per size, size and data grow together and cannot be told apart."""
    if all(len(cell.steps) == 1 for cell in design.cells.values()):
        return {}
    return _by_arm(design, found, fit_params_tokens_law)


def isoflop(design: Design, found: dict[Run, Result]) -> dict[str, dict[str, Any]]:
    return _by_arm(design, found, fit_isoflop) if design.study.flops else {}


def _by_arm(
    design: Design, found: dict[Run, Result], fit: Callable[[list[Result]], Law | IsoFlop]
) -> dict[str, dict[str, Any]]:
    laws: dict[str, dict[str, Any]] = {}
    for arm in design.arms:
        try:
            law = fit([result for result in found.values() if result.arm == arm.name])
        except UserError as error:
            laws[arm.name] = {"sentence": f"{arm.name}: no fit. {error}", "fit": None}
        else:
            laws[arm.name] = {"sentence": f"{arm.name}: {law.summary()}", "fit": law.to_raw()}
    return laws
