"""`kimijax doctor`: check and time every kernel on the hardware at hand."""

import sys
from typing import Annotated

from kimijax.cli.common import JsonOption, Values, emit, option
from kimijax.errors import UserError, suggest

OpOption = Annotated[
    Values, option("OP", "Only kda, attention or grouped_matmul. Repeatable.", "--op")
]


def doctor(ops: OpOption = None, as_json: JsonOption = False) -> None:
    """Check every kernel on this device, tune its block sizes, and time it beside its peers."""
    from pallas_kernels.autotune.validate import HangError
    from pallas_kernels.common.backends import OPS
    from pallas_kernels.doctor import examine
    from pallas_kernels.hardware import plugins

    plugins.leave_unstarted()
    for op in ops or ():
        if op not in OPS:
            raise UserError(f"--op: there is no op {op!r}. {suggest(op, OPS)}")
    try:
        report = examine(ops or OPS)
    except HangError as error:
        raise UserError(str(error)) from error
    emit(report.to_raw(), report.summary(), as_json)
    if not report.ok:
        sys.exit(1)
