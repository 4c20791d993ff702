"""What is settled when a kernel first meets a real device: its tiles, and whether to trust it."""

import contextlib
import functools
import json
import logging
from typing import Any

import jax

from pallas_kernels import backends, store, tuning
from pallas_kernels.problems import Problem
from pallas_kernels.self_check import Check

logger = logging.getLogger(__name__)


@functools.cache
def settle(problem: Problem, backend: str) -> tuple[Any, str | None]:
    """The tiles, and how the check failed. Tuned tiles that fail give way to the defaults."""
    candidates = backends.module(problem.op, backend).CANDIDATES
    for tiles in dict.fromkeys([tuning.recall(problem, backend), candidates[0]]):
        if not (failure := Check(problem.shrunk(), backend, tiles).verdict().failure):
            break
    index, shared_failure = _agree(store.digest(problem), [candidates.index(tiles), failure])
    if failure and not shared_failure:
        logger.warning("%s: following the other hosts, although here %s", problem.op, failure)
    return candidates[index], shared_failure


def _agree(topic: str, proposal: list[Any]) -> list[Any]:
    """The first proposal made in a job. Hosts have their own caches, but must run one program."""
    if jax.process_count() == 1:
        return proposal
    from jax._src.distributed import global_state

    if global_state.client is None:
        return proposal
    key = f"pallas_kernels/{topic}"
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # another host was first
        global_state.client.key_value_set(key, json.dumps(proposal))
    return json.loads(global_state.client.blocking_key_value_get(key, 60_000))
