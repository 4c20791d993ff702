"""The FLOPs that both passes execute, and the HBM bytes that they move, counted from the source.

These hold for bfloat16, the default tiles, causal attention and the shapes in `run.py`. On the
GPU, blocks that share an array run together, and are assumed to find it in the L2 cache.
"""

import numpy as np

from pallas_kernels.grouped_matmul import schedule
from pallas_kernels.problems import KDA, Attention, GroupedMatmul


def kda_on_tpu(problem: KDA, step_flops: int) -> tuple[int, int]:
    """A step of the grid takes 128 tokens of 8 heads, each of 128 channels."""
    rows = problem.batch * problem.length * problem.heads
    return rows // (128 * 8) * step_flops, rows * ((14 * 128 + 4) + (24 * 128 + 8))


def kda_on_gpu(problem: KDA) -> tuple[int, int]:
    rows, k, v = problem.batch * problem.length * problem.heads, problem.key_dim, problem.value_dim
    cuts = 6 if problem.g_min is None else 3
    chunks = 128 * (k * (4 + 4 * cuts) + 30 * 64)
    walks = v * (6 * k + 256) + v * (4 * k + 128) + v * (6 * k + 512)
    inputs = k * (10 * v + 128 * (6 + 7 * cuts + (cuts < 6)))
    return rows * (2 * chunks + walks + inputs), rows * (60 * k + 18 * v + 1408 + k * v // 8)


def attention(problem: Attention, backend: str) -> tuple[int, int]:
    length, d, v = problem.length, problem.key_dim, problem.value_dim
    heads = problem.batch * problem.heads
    if backend == "tpu":  # a block on the diagonal computes three quarters of its square
        side = length // 1024
        pairs, fetched = 1024**2 * (2 * side**2 + side) // 4, 1024 * side * (side + 1) // 2
        traffic = 2 * (d + v) * (4 * length + 2 * fetched) + 16 * length
        return heads * pairs * 2 * (4 * d + 3 * v), heads * traffic
    pairs = length * (length + 128) // 2
    channels = (2 * d + 2 * v) + 2 * v + (3 * d + 2 * v) + (3 * d + 3 * v)  # forward, sums, dq, dkv
    return heads * pairs * 2 * (5 * d + 4 * v), heads * length * 2 * channels


def grouped_matmul(problem: GroupedMatmul, backend: str) -> tuple[int, int]:
    sizes = problem.group_sizes(np.random.default_rng(0))
    if backend == "tpu":
        visits = schedule.visits(sizes, problem.rows, 512)
        spans = np.asarray(visits.end - visits.start // 16 * 16)[: visits.total[0]]
        windows = 128, 128, 256  # forward, dx, dw
    else:
        spans, windows = sizes + (np.cumsum(sizes) - sizes) % 8, (64, 64, 64)
    rows = sum(int(np.sum(-(-spans // window) * window)) for window in windows)
    return 2 * rows * problem.in_dim * problem.out_dim, 3 * problem.traffic()[0]
