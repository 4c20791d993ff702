"""Each task of a Slurm job runs a trainer, lets it save when told to stop, and requeues the job."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import FrameType

import submitit

from kimijax.errors import UserError
from kimijax.launch import trainer
from kimijax.launch.slurm.queue import RUNNING, ask_slurm, failure_files

# Below the range from which Linux hands out ports of its own accord.
_PORTS = range(20_000, 30_000)


def train(run: Path, gpus_per_task: int) -> None:
    """Run a task. Slurm sends SIGUSR2 before the time limit, and SIGTERM to preempt or cancel."""
    job = submitit.JobEnvironment()
    for stale in set(failure_files(job.paths.folder, job.job_id)) - {_failure_file(job)}:
        stale.unlink(missing_ok=True)
    log = trainer.log_file(run, job.global_rank)
    saved_before = _checkpoints(run)
    code, signals = _supervise(trainer.command(run), log, _peers(job, gpus_per_task))
    if code and not signals:
        _fail(job, trainer.explain(code, log, "raise launch.memory_gb"))
    # When one task fails, Slurm ends the rest with the signal that also announces preemption.
    if not code or job.global_rank or _failure_file(job).exists():
        return
    if signals == {signal.SIGUSR2} and _checkpoints(run) == saved_before:
        _fail(job, f"it saved nothing within its time limit; raise launch.minutes (see {log})")
    # A job that is still running has had a mere warning. Otherwise Slurm has settled its fate.
    try:
        state = ask_slurm("squeue", "--noheader", "--format=%T", f"--jobs={job.job_id}")
        if state.strip() in RUNNING:
            ask_slurm("scontrol", "requeue", job.job_id)
    except UserError as error:
        _fail(job, f"it was stopped, and could not be requeued: {error} (see {log})")


def _peers(job: submitit.JobEnvironment, gpus_per_task: int) -> dict[str, str]:
    """Return the environment in which a job's trainers find each other and divide its GPUs."""
    if job.num_tasks == 1:
        return {}
    port = _PORTS[int(job.raw_job_id) % len(_PORTS)]
    peers = {
        "KIMIJAX_COORDINATOR": f"{job.hostnames[0]}:{port}",
        "KIMIJAX_PROCESSES": str(job.num_tasks),
        "KIMIJAX_PROCESS_ID": str(job.global_rank),
    }
    if job.num_nodes > 1:  # On the first node, its own name may mean the loopback interface.
        peers["JAX_COORDINATOR_BIND_ADDRESS"] = f"[::]:{port}"
    gpus = range(job.local_rank * gpus_per_task, (job.local_rank + 1) * gpus_per_task)
    return peers | ({"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, gpus))} if gpus else {})


def _supervise(command: list[str], log: Path, env: dict[str, str]) -> tuple[int, set[int]]:
    """Run a command to its end, and return its exit code and the stop signals that came."""
    signals: set[int] = set()
    with log.open("ab") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | env)

    # Some clusters signal all processes of a task, and others only this one.
    def pass_on(number: int, frame: FrameType | None) -> None:
        if not signals:
            child.send_signal(signal.SIGUSR2)
        signals.add(number)

    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, pass_on)
    code = child.wait()
    return code if code >= 0 else 128 - code, signals


def _checkpoints(run: Path) -> set[str]:
    return {path.name for path in run.glob("checkpoints/*") if path.name.isdigit()}


def _failure_file(job: submitit.JobEnvironment) -> Path:
    """Return the failure file of this attempt. A requeued job keeps its id."""
    requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return job.paths.folder / f"{job.job_id}_failure{requeues or ''}.txt"


def _fail(job: submitit.JobEnvironment, reason: str) -> None:
    """Exit, and record the reason unless another task failed first, and so caused this."""
    with contextlib.suppress(OSError), _failure_file(job).open("x", encoding="utf-8") as note:
        note.write(reason)
    sys.exit(reason)
