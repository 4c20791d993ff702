"""Submits runs as Slurm job arrays, through submitit. They outlive the study's process."""

import functools
import logging
import os
import shlex
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from kimijax.display import formatting
from kimijax.errors import UserError
from kimijax.launch.base import CORE_FLOPS, Allocation, Clock, LaunchConfig, Launcher, Request
from kimijax.launch.slurm.queue import Queue, SlurmJob, Submission, ask_slurm

logger = logging.getLogger(__name__)

# Well under the largest array that Slurm accepts by default.
_MOST_JOBS = 256
# Slurm may send its warning this much earlier than it was asked to.
_SECONDS_EARLY = 60
# Jobs are found again by their name and log, and told of the time limit by this signal.
_RESERVED = {"array", "job-name", "output", "error", "signal"}
# These decide a run's devices or its warning, so they have keys of their own.
_KEYS = {"nodes": "nodes", "ntasks": "tasks_per_node", "time": "minutes"}


class SlurmConfig(LaunchConfig):
    """The resources that one run asks of the cluster.

    Attributes:
        gpus, memory_gb: of each node.
        cpus: of each task. A task is one trainer process, with an equal share of its node's GPUs.
        minutes: the time limit. A run that needs longer saves and goes back into the queue.
        notice_seconds: how long before that limit it is told to save.
        sbatch: other options by their long names, such as `{account: lab, exclusive: true}`.
        setup: shell lines to run before the trainers start.
    """

    kind: str = "slurm"
    partition: str | None = None
    nodes: PositiveInt = 1
    tasks_per_node: PositiveInt = 1
    gpus: NonNegativeInt = 1
    cpus: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    minutes: PositiveInt = 240
    notice_seconds: PositiveInt = 180
    sbatch: dict[str, bool | int | str | None] = pydantic.Field(default_factory=dict)
    setup: tuple[str, ...] = ()

    @pydantic.field_validator("sbatch")
    @classmethod
    def _check_options(cls, options: dict[str, object]) -> dict[str, object]:
        options = {key.lstrip("-").replace("_", "-"): value for key, value in options.items()}
        for key, value in options.items():
            if key in _RESERVED:
                raise ValueError(f"kimijax sets --{key} itself. Remove it.")
            if own := _KEYS.get(key.removesuffix("-per-node")):
                raise ValueError(f"set launch.{own} in place of --{key}.")
            if "\n" in f"{key}{value}":
                raise ValueError(f"{key} holds a line break. Write it on one line.")
        return options

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.gpus % self.tasks_per_node:
            raise ValueError(
                f"{self.tasks_per_node} tasks cannot share a node's GPUs ({self.gpus}) equally. "
                "Make `gpus` a multiple of `tasks_per_node`."
            )
        if self.minutes * 60 <= self.notice_seconds + _SECONDS_EARLY:
            raise ValueError(
                f"a run would be told to stop as it starts. Raise `minutes` ({self.minutes}), "
                f"or lower `notice_seconds` ({self.notice_seconds})."
            )
        return self

    def options(self) -> dict[str, bool | int | str]:
        """Return the options for `sbatch`, by their long names."""
        options = {
            "partition": self.partition,
            "nodes": self.nodes,
            "ntasks-per-node": self.tasks_per_node,
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "cpus-per-task": self.cpus,
            "mem": f"{round(self.memory_gb * 1024)}M" if self.memory_gb else None,
            "time": self.minutes,
            "requeue": True,
            **self.sbatch,
        }
        return {k: v for k, v in options.items() if v is not None and v is not False}

    def build(
        self, sizes: Mapping[str, int], out: Path, clock: Clock, workers: int | None
    ) -> Launcher:
        return SlurmLauncher(Queue(out, clock), self.by_rung(sizes), workers)


class SlurmLauncher(Launcher):
    """Submits the runs that are ready and ask for the same resources as one array."""

    def __init__(
        self, queue: Queue, configs: Mapping[str, SlurmConfig], workers: int | None
    ) -> None:
        self.queue: Queue = queue
        self._configs = configs
        self._check_once = functools.cache(self._check_request)
        self.workers = workers or _MOST_JOBS
        if not any(config.gpus for config in configs.values()):
            self.speed = CORE_FLOPS

    def allocation(self, request: Request) -> Allocation:
        self._check_once(config := self._configs[request.rung])
        devices = config.nodes * (config.gpus or config.tasks_per_node)
        return Allocation(devices, config.nodes * config.tasks_per_node)

    def _check_request(self, config: SlurmConfig) -> None:
        """Have Slurm check a request now, since the top rung may be submitted days from now."""
        if not shutil.which("sbatch"):
            raise UserError(
                "launch.kind is slurm, but there is no `sbatch` here. Run this on a login node, "
                "or train on this machine: leave out --cluster, or --set launch=null."
            )
        if set("%\\\n") & set(str(self.queue.folder)):
            raise UserError(
                f"Slurm cannot write logs under {self.queue.folder}: it reads % and \\ in a path "
                "as patterns, and a line break as its end. Choose another folder with --out."
            )
        flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in config.options().items()]
        try:
            ask_slurm("sbatch", "--test-only", *flags, "--wrap=true")
        except UserError as error:
            raise UserError(
                f"Slurm refuses {shlex.join(flags)}: {error} Change `launch` to suit the cluster."
            ) from None

    def start(self, ready: Mapping[Path, Request], most: int) -> Iterator[tuple[Path, SlurmJob]]:
        arrays: dict[SlurmConfig, list[Path]] = {}
        for run, request in list(ready.items())[:most]:
            arrays.setdefault(self._configs[request.rung], []).append(run)
        for config, runs in arrays.items():
            for first in range(0, len(runs), _MOST_JOBS):
                self._submit(config, runs[first : first + _MOST_JOBS])
            yield from ((run, SlurmJob(self.queue, run)) for run in runs)

    def _submit(self, config: SlurmConfig, runs: list[Path]) -> None:
        import submitit
        from submitit.core import utils

        from kimijax.launch.slurm import task

        name = f"kimijax-{uuid.uuid4().hex[:8]}"
        python = shlex.join([sys.executable, "-P"])
        # Naming the platforms makes a missing CUDA plugin an error, where JAX would take the CPU.
        platforms = "cuda,cpu" if config.gpus else "cpu"
        env = {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": platforms}
        cpus = config.options().get("cpus-per-task")
        executor = submitit.SlurmExecutor(self.queue.folder, python=python)
        executor.update_parameters(
            job_name=name,
            time=config.minutes,
            signal_delay_s=config.notice_seconds,
            additional_parameters=config.options(),
            setup=[*(f"export {k}={shlex.quote(v)}" for k, v in env.items()), *config.setup],
            # One failed task ends the rest. Some releases of `srun` do not inherit the job's cores.
            srun_args=["--kill-on-bad-exit=1", *([f"--cpus-per-task={cpus}"] if cpus else [])],
            stderr_to_stdout=True,
            wckey=None,
        )
        gpus = config.gpus // config.tasks_per_node
        tasks = [functools.partial(task.train, run.absolute(), gpus) for run in runs]

        def record(ids: Iterable[str | None]) -> None:
            pairs = enumerate(zip(runs, ids, strict=True))
            self.queue.add({r.name: Submission(array=name, index=i, id=j) for i, (r, j) in pairs})

        record([None] * len(runs))
        # The study may itself be a job, whose variables must not reach those that it submits.
        site = {key: value for key, value in os.environ.items() if key.startswith("SLURM_CONF")}
        try:
            with submitit.helpers.clean_env(), utils.environment_variables(**site):
                jobs = executor.submit_array(tasks)
        except (utils.FailedJobError, utils.FailedSubmissionError) as error:
            raise UserError(
                f"Slurm refused {formatting.count(len(runs), 'job')}: {str(error).strip()}\n"
                "If it limits the jobs that you may queue, --set workers=N keeps to N."
            ) from None
        record(job.job_id for job in jobs)
        array = jobs[0].job_id.partition("_")[0]
        logger.info("Submitted %s as Slurm job %s.", formatting.count(len(runs), "run"), array)
