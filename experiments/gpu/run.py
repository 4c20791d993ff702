"""Time the kernels on one GPU, beside their peers and beside the libraries that JAX offers.

    python experiments/gpu/run.py --who ours,packed,fla kda-48b kda-rung

Each row is printed as a line of JSON as soon as it is measured.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import rivals

import pallas_kernels
from pallas_kernels.autotune import validate
from pallas_kernels.autotune.validate import describe
from pallas_kernels.autotune.workloads import KDA, Attention, GroupedMatmul, Workload
from pallas_kernels.common import backends
from pallas_kernels.doctor import peers, timing
from pallas_kernels.doctor.timing import Variant, Work

_kda = functools.partial(KDA, key_dim=128, value_dim=128)
_mla = functools.partial(Attention, key_dim=192, value_dim=128)
SHAPES: dict[str, Workload] = {
    "kda-48b": _kda(length=8192, heads=32),
    "kda-bounded": _kda(length=8192, heads=32, g_min=-5.0),
    "kda-rung": _kda(batch=8, length=4096, heads=8),
    "kda-long": _kda(length=32768, heads=8),
    "mla-48b": _mla(length=8192, heads=32),
    "mla-rung": _mla(batch=8, length=4096, heads=8),
    "gqa": Attention(length=8192, heads=32, queries_per_key=4, key_dim=128, value_dim=128),
    "mha-128": Attention(batch=16, length=2048, heads=6, key_dim=128, value_dim=128),
    "mha-64": Attention(batch=32, length=1024, heads=12, key_dim=64, value_dim=64),
    "experts-48b": GroupedMatmul(rows=65536, groups=32, in_dim=2304, out_dim=2048),
    "experts-k2": GroupedMatmul(rows=32768, groups=12, in_dim=2048, out_dim=7168),
    "experts-up": GroupedMatmul(rows=262144, groups=64, in_dim=1024, out_dim=896),
    "experts-down": GroupedMatmul(rows=262144, groups=64, in_dim=448, out_dim=1024),
}


def packed(workload: Any) -> Workload:
    """The same workload with about four documents in each sequence."""
    return dataclasses.replace(workload, packed=True)


def candidates(workload: Workload) -> list[Variant]:
    """The Hopper kernel with each set of tile sizes other than the default."""
    others = backends.module(workload.op, "gpu").CANDIDATES[1:]
    return [timing.ours(workload, "gpu", tiles) for tiles in others]


def public(workload: Workload) -> list[Variant]:
    """The op as a model calls it: validated on first use, with NaN isolation and the clamp."""

    def call(*arrays: Any, **options: Any) -> Any:
        op = functools.partial(getattr(pallas_kernels, workload.op), backend="gpu", **options)
        if workload.op == "kda":
            return op(*arrays[:5], initial_state=arrays[5], segment_ids=arrays[6])
        return op(*arrays[:3], segment_ids=arrays[3])

    def prepare() -> tuple[Work, Work]:
        if failure := validate.select_tiles(workload, "gpu")[1]:
            raise RuntimeError(failure)
        passes = (functools.partial(f, call) for f in (workload.forward, workload.both_passes))
        return timing.jitted(*passes, timing.inputs(workload))

    return [Variant("", prepare)]


def _peer(build: Callable[..., Any], *settings: Any) -> Callable[[Workload], list[Variant]]:
    return peers.Peer("", "", "", (), build, settings or (None,)).variants


IMPLEMENTATIONS: dict[str, Callable[[Workload], list[Variant]]] = {
    "ours": lambda workload: [timing.ours(workload, "gpu")],
    "tiles": candidates,
    "public": public,
    "packed": lambda workload: [timing.ours(packed(workload), "gpu")],
    "packed-public": lambda workload: public(packed(workload)),
    "xla": lambda workload: [timing.ours(workload, "xla")],
    "fla": _peer(peers.chunk_kda),
    "torch-cudnn": _peer(rivals.torch_cudnn),
    "torch-grouped": _peer(rivals.torch_grouped_mm),
    "jax-cudnn": _peer(rivals.jax_cudnn),
    "jax-cudnn-mask": lambda workload: _peer(rivals.jax_cudnn)(packed(workload)),
    "jax-cudnn-offsets": lambda workload: _peer(rivals.jax_cudnn_offsets)(packed(workload)),
    "jax-triton": _peer(rivals.jax_triton_attention),
    "jax-triton-packed": lambda workload: _peer(rivals.jax_triton_attention)(packed(workload)),
    "ragged-dot": _peer(rivals.ragged_dot),
}


def milliseconds_by_kernel(work: Work, in_torch: bool) -> dict[str, float]:
    """The device time of each kernel in one call, for those that take at least 1% of it."""
    times: dict[str, float] = collections.defaultdict(float)
    if in_torch:
        from torch import profiler

        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as trace:
            work(1)
        for event in trace.key_averages():
            times[event.key[:60]] += event.self_device_time_total / 1e3
    else:
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                work(1)
            data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        lines = (line for plane in data.planes if "GPU" in plane.name for line in plane.lines)
        for event in (event for line in lines if "Stream" in line.name for event in line.events):
            times[event.name[:60]] += event.duration_ns / 1e6
    return {name: round(ms, 3) for name, ms in times.items() if 100 * ms >= sum(times.values())}


def measure(
    shape: str, who: str, alone: Callable[[], Any] = contextlib.nullcontext
) -> Iterator[dict[str, Any]]:
    """One row for each variant. Only the timing, not the compiling, runs inside `alone()`."""
    for variant in IMPLEMENTATIONS[who](SHAPES[shape]):
        row: dict[str, Any] = {"shape": shape, "who": who, "tiles": variant.setting}
        try:
            forward, both = variant.prepare()
            forward(1)
            both(1)
            with alone():
                row["forward_ms"] = round(1e3 * timing.seconds(forward), 3)
                row["both_ms"] = round(1e3 * timing.seconds(both), 3)
                row["kernels"] = milliseconds_by_kernel(both, who.startswith(("fla", "torch")))
        except Exception as error:
            row["failure"] = describe(error)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--who", default="ours", help=f"some of {','.join(IMPLEMENTATIONS)}")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too
    for shape in arguments.shapes:
        for who in arguments.who.split(","):
            for row in measure(shape, who):
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
