"""Following a study's Slurm jobs, whichever process submitted them."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path

from kimijax.display import formatting
from kimijax.errors import UserError
from kimijax.launch.slurm.queue import FORGOTTEN, Entry, Queue, ask_slurm
from kimijax.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 10.0
_SECONDS_TO_COMPLETE = 60
# NFS may show a file that another machine has replaced as it was, for this long.
_SECONDS_STALE = 60.0


class Watch:
    """One `squeue` call every few seconds serves all jobs."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._entries: dict[str, Entry] = {}
        self._looked = -math.inf
        self._trouble: str | None = None

    def job(self, run: Path) -> "SlurmJob":
        return SlurmJob(self, run)

    def entry(self, run: Path) -> Entry | None:
        """None for a job that is newer than the last look."""
        if time.monotonic() - self._looked >= _SECONDS_BETWEEN_LOOKS:
            self._look()
            self._looked = time.monotonic()
        return self._entries.get(run.name)

    def _look(self) -> None:
        """Jobs go on while Slurm's controller is away, so the study does too."""
        try:
            entries = self.queue.entries()
        except UserError as error:
            if str(error) != self._trouble:
                logger.warning("warning: %s Still waiting for the study's jobs.", error)
            self._trouble = str(error)
            return
        self._trouble = None
        self._entries = {run: _requeue_if_preempted(entry) for run, entry in entries.items()}


def _requeue_if_preempted(entry: Entry) -> Entry:
    """Some partitions cancel the jobs that they preempt."""
    if entry.state == "PREEMPTED":
        with contextlib.suppress(UserError):
            ask_slurm("scontrol", "requeue", entry.id)
            return Entry(entry.ticket, "PENDING")
    return entry


class SlurmJob:
    def __init__(self, watch: Watch, run: Path) -> None:
        self._watch, self._run = watch, run
        self._stale_until: float | None = None

    def poll(self) -> str | None:
        entry = self._watch.entry(self._run)
        if not entry or not entry.ended:
            return None
        if entry.state in ("COMPLETED", FORGOTTEN):
            self._stale_until = self._stale_until or time.monotonic() + _SECONDS_STALE
            with contextlib.suppress(UserError):  # the ledger reports any damage
                record = RunFolder(self._run).record()
                seems_running = not record or record.status == "running"
                if seems_running and time.monotonic() < self._stale_until:
                    return None
        return self._watch.queue.explain(entry)

    def interrupt(self) -> None:
        """It goes on without the study."""

    def close(self) -> None:
        """Nothing of it is on this machine."""


def left_behind(queue: Queue) -> set[str]:
    """The runs whose jobs an earlier command left queued or running. The rest are forgotten."""
    for _ in range(_SECONDS_TO_COMPLETE):
        try:
            live = queue.live()
        except UserError as error:
            raise UserError(
                f"{error} This study may have jobs in the queue, so try again once Slurm answers."
            ) from None
        # One that has just been cancelled is to be submitted again, not adopted.
        if all(entry.state != "COMPLETING" for entry in live.values()):
            break
        time.sleep(1)
    queue.keep_only(live)
    return set(live)


@contextlib.contextmanager
def naming_what_goes_on(queue: Queue) -> Iterator[None]:
    """If the block is cut short, say which jobs it leaves and how to cancel them."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(UserError):
            if live := queue.live().values():
                arrays = sorted({entry.id.partition("_")[0] for entry in live}, key=int)
                logger.warning(
                    "Slurm goes on with %s. To cancel: scancel %s\n"
                    "The study's later runs are submitted only while this command is running.",
                    formatting.count(len(live), "queued or running job"),
                    " ".join(arrays),
                )
        raise
