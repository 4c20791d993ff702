"""A budget is the temporary memory that both passes of a kernel ought to need, in bfloat16.

Arguments and results are not counted. The tests hold the compilers to 1.5 times these figures.
"""

from pallas_kernels.autotune.workloads import KDA, Attention, Workload

_TABLES = 2**20  # lists of blocks to visit, and the compiler's own small buffers


def temporaries(workload: Workload, backend: str) -> int:
    """Return bytes, for up to 16,384 tokens and head sizes that need no padding."""
    if isinstance(workload, KDA):
        per_row = _kda(workload, backend)
    elif isinstance(workload, Attention):
        per_row = _attention(workload, backend)
    else:
        return _TABLES
    return _TABLES + workload.batch * workload.length * workload.heads * per_row


def _kda(workload: KDA, backend: str) -> int:
    state = 2 * workload.key_dim * workload.value_dim
    if backend == "tpu":
        return state // 128
    # A state and its gradient for each chunk; decayed q, k and beta k; errors; three triangles.
    return 2 * state // 64 + 2 * (3 * workload.key_dim + workload.value_dim + 3 * 64)


def _attention(workload: Attention, backend: str) -> int:
    if backend == "gpu":
        return 4 * 4  # row statistics
    # Two row statistics. An array whose rows fill whole registers is copied to be transposed, and
    # so is its gradient. There is one of each width for queries, and one for keys.
    copied = 2 * 2 * sum(size for size in (workload.key_dim, workload.value_dim) if size % 128 == 0)
    return 2 * 4 + copied + copied // workload.queries_per_key
