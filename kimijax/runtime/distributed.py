"""Multi-host coordination: starting the processes of one run, and keeping them in step.

All of them run the same code, so they make the calls below in the same order. With one process,
each call does the obvious thing and nothing distributed happens.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from kimijax.errors import DamagedError, UserError

T = TypeVar("T")

PATIENCE_SECONDS = 7 * 24 * 3600
"""One process may tokenize or save for hours. A dead one is noticed by its heartbeat."""
_EXIT_BARRIER_MS = 10_000
_rounds = itertools.count()


def join(coordinator: str, processes: int, process_id: int) -> None:
    """Connect to the other processes at HOST:PORT, where process 0 listens. Nothing is detected."""
    _host_and_port(coordinator)
    if not 0 <= process_id < processes:
        raise UserError(f"--process-id {process_id}: number the processes 0 to {processes - 1}.")
    # On some machines their own name means loopback, so JAX's variable may name a wider address.
    listen_at = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
    if process_id == 0:
        _check_bindable(listen_at)
    _initialize(
        coordinator_address=coordinator,
        coordinator_bind_address=listen_at,
        num_processes=processes,
        process_id=process_id,
        cluster_detection_method="deactivate",
    )


def discover() -> None:
    """Let JAX find the other processes: on a TPU pod, under Slurm or under MPI."""
    own_gpus = None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else _own_gpus()
    try:
        _initialize(local_device_ids=own_gpus)
    except ValueError as error:
        raise UserError(
            f"--distributed: JAX found no cluster here ({error}) "
            "Give --coordinator, --processes and --process-id instead."
        ) from error


def _own_gpus() -> list[int] | None:
    """Return this process's share of its node. JAX would take one GPU, and leave the rest idle.

    To JAX, an empty list means all that are visible, and None its own choice.
    """
    if not (place := _place_on_node()):
        return None
    rank, processes = place
    gpus = len([name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    if processes == 1 or "SLURM_GPUS_PER_TASK" in os.environ or 0 < gpus < processes:
        return []  # It is alone, or sees only the GPUs that it was bound to.
    if gpus % processes:
        raise UserError(
            f"--distributed: {processes} processes cannot share a node's {gpus} GPUs equally. "
            "Start one for each node, or give each its JAX_LOCAL_DEVICE_IDS."
        )
    share = gpus // processes
    return list(range(rank * share, (rank + 1) * share)) or None


def _place_on_node() -> tuple[int, int] | None:
    """Return this process's local rank, and the number of processes on its node."""
    env = os.environ
    if size := env.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(env["OMPI_COMM_WORLD_LOCAL_RANK"]), int(size)
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]  # "2(x3),1"
    return (int(env["SLURM_LOCALID"]), tasks[int(env["SLURM_NODEID"])]) if tasks else None


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise UserError(f"--coordinator {address}: write it as HOST:PORT, such as node0:8476.")
    return host.strip("[]"), int(port)


def _check_bindable(address: str) -> None:
    """JAX crashes on an address that it cannot listen on."""
    host, port = _host_and_port(address)
    if host == "::" and not socket.has_dualstack_ipv6():
        host = ""  # JAX falls back to IPv4 too
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UserError(
            f"--coordinator: process 0 cannot listen at {address} ({error.strerror}). "
            "Give an address of its machine, with a free port."
        ) from error


def _initialize(**settings: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    jax.distributed.initialize(**settings)
    jax.devices()  # The back ends meet too, and wait for each other only briefly.


def _service() -> Any:
    """Return JAX's key-value store. Unlike a collective, it needs no device and can wait long."""
    from orbax.checkpoint import multihost

    return multihost.get_jax_distributed_client()


def process_count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_primary() -> bool:
    return process_count() == 1 or jax.process_index() == 0


def check_all_used(mesh: Mesh) -> None:
    if idle := set(range(process_count())) - {device.process_index for device in mesh.devices.flat}:
        raise UserError(
            f"mesh: its {mesh.size} devices leave out process {min(idle)}. "
            "Leave mesh.data unset, or start fewer processes."
        )


def all_gather(value: T) -> list[T]:
    """Return every process's JSON value, in their order."""
    if process_count() == 1:
        return [value]
    name, service = f"kimijax/{next(_rounds)}", _service()
    service.key_value_set(f"{name}/{jax.process_index()}", json.dumps(value))
    service.wait_at_barrier(name, PATIENCE_SECONDS * 1000)
    found = dict(service.key_value_dir_get(name))
    return [json.loads(found[f"{name}/{index}"]) for index in range(process_count())]


@contextlib.contextmanager
def sync_errors() -> Iterator[None]:
    """Bad input or an interruption in any process ends the block in all of them.

    Inside, the processes must not wait for each other.
    """
    try:
        yield
    except (UserError, OSError, KeyboardInterrupt) as error:
        all_gather([str(error), isinstance(error, DamagedError)])
        raise
    for index, (problem, is_damage) in enumerate(all_gather([None, False])):
        if problem is not None:
            kind = DamagedError if is_damage else UserError
            raise kind(f"process {index}: {problem}") if problem else KeyboardInterrupt


def on_primary(action: Callable[[], T]) -> T:
    """Run something in the primary process, number 0. All get its JSON result, or its error."""
    with sync_errors():
        result: Any = action() if is_primary() else None
    return all_gather(result)[0]


def flags(raised: bool) -> jax.Array:
    """Put this process's flag on each of its devices in the current mesh. No process waits."""
    mesh = jax.sharding.get_mesh()
    placement = NamedSharding(mesh, jax.P(mesh.axis_names))
    return jax.make_array_from_callback((mesh.size,), placement, lambda _: np.array([raised]))


def replicate(tree: T) -> T:
    """Replicate small arrays of one mesh, so that every process can read them."""
    if process_count() == 1:
        return tree
    return _replicate(tree, NamedSharding(jax.tree.leaves(tree)[0].sharding.mesh, jax.P()))


_replicate = jax.jit(jax.sharding.reshard, static_argnums=1)


@contextlib.contextmanager
def abort_on_error() -> Iterator[None]:
    """Wrap all of a command's work, so that a process that fails alone exits at once.

    Otherwise it would wait for the rest to exit, while they wait for it in a collective.
    """
    try:
        yield
    except BaseException as error:
        if process_count() > 1:
            try:
                _service().wait_at_barrier("kimijax/exit", _EXIT_BARRIER_MS)
            except jax.errors.JaxRuntimeError:
                _abort(error)
        raise


def _abort(error: BaseException) -> NoReturn:
    expected = isinstance(error, UserError | OSError | KeyboardInterrupt)
    logging.getLogger(__name__).error(
        "error: process %d stops, and the others will follow: %s\n"
        "Start them all again to go on from the last checkpoint.",
        jax.process_index(),
        str(error) or "interrupted",
        exc_info=None if expected else error,
    )
    sys.stdout.flush()
    os._exit(130 if isinstance(error, KeyboardInterrupt) else 1)
