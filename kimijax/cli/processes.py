"""The options that make a command one of several processes."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Annotated

from kimijax.cli.common import flag, option
from kimijax.errors import UserError

_COORDINATOR = "With several processes, where process 0 listens for the others."

CoordinatorOption = Annotated[
    str | None, option("HOST:PORT", _COORDINATOR, envvar="KIMIJAX_COORDINATOR")
]
ProcessesOption = Annotated[
    int | None, option("N", "How many there are.", "--processes", min=1, envvar="KIMIJAX_PROCESSES")
]
ProcessIdOption = Annotated[
    int | None, option("I", "Which this one is.", min=0, envvar="KIMIJAX_PROCESS_ID")
]
DistributedOption = Annotated[
    bool, flag("--distributed", "Let JAX find the others: on a TPU pod, Slurm or MPI.")
]


@contextlib.contextmanager
def joined(
    coordinator: str | None, processes: int | None, process_id: int | None, discover: bool
) -> Iterator[None]:
    """Work with the other processes, if the options name any. Only the first logs."""
    from kimijax.runtime import distributed

    options = {"--coordinator": coordinator, "--processes": processes, "--process-id": process_id}
    given = [name for name, value in options.items() if value is not None]
    if discover and given:
        raise UserError(f"--distributed finds the processes itself. Leave out it or {given[0]}.")
    if discover:
        distributed.discover()
    elif coordinator is not None and processes is not None and process_id is not None:
        distributed.join(coordinator, processes, process_id)
    elif given:
        missing = " and ".join(name for name in options if name not in given)
        raise UserError(f"{given[0]} needs {missing} too. For one process, give none of them.")
    if not distributed.is_primary():
        logging.getLogger("kimijax").setLevel(logging.ERROR)
    muffled = _output_to_stderr() if distributed.process_count() > 1 else contextlib.nullcontext()
    with distributed.abort_on_error(), muffled:
        yield


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """The libraries that connect devices print from C++, which would spoil `--json`."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
