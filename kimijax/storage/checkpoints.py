"""What can be read of a checkpoint without JAX: whether it is complete, and its progress."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kimijax.errors import UserError
from kimijax.storage import integrity
from kimijax.storage.files import absolute, is_remote

COMMIT_MARKER = "commit_success.txt"
_REMEDY = "Restore it from a copy, or train or import it again with another --out."
_UNCHECKED = "Remove that file, and the checkpoint opens with its chunks' own checksums."
# TensorStore's statuses that blame the machine or the network, and not what is stored.
_NO_ACCESS = re.compile(
    "ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED"
    "|UNAVAILABLE"
)


def steps_in(folder: Path) -> list[int]:
    """List the steps that have a complete checkpoint, oldest first."""
    return sorted(int(entry.name) for entry in folder.glob("*") if is_complete(entry))


def is_complete(step: Path) -> bool:
    """Return whether a save finished. An imported step 0 has no commit marker: run.json serves."""
    if not step.name.isdigit():
        return False
    return not is_remote(step) or step.name == "0" or (step / COMMIT_MARKER).exists()


@contextlib.contextmanager
def reading(item: Path) -> Iterator[None]:
    """Explain a failure to read an item. Orbax reports damage in any way, even as `Exception`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | MemoryError) or type(error).__name__ == "JaxRuntimeError":
            raise
        cause = error.__cause__ or error
        if _NO_ACCESS.search(str(cause)) or isinstance(cause, PermissionError | ConnectionError):
            raise UserError(
                f"{item} cannot be read now: {str(cause)[:300]}\nCheck the access, and try again."
            ) from error
        raise integrity.damaged(item, _REMEDY) from error


def verify_item(item: Path) -> None:
    names = integrity.sealed(item.parent, _UNCHECKED)
    integrity.verify(item.parent, [n for n in names if n.startswith(f"{item.name}/")], _REMEDY)


def read_progress(step: Path) -> dict[str, Any]:
    """Read the seconds trained so far, and the objective's state."""
    with reading(path := absolute(step / "progress")):
        verify_item(path)
        return dict(json.loads((path / "metadata").read_bytes()))
