"""The temporary memory that both passes of each Pallas back end ought to need, in bfloat16.

Arguments and results are not counted. The tests hold the compilers to 1.5 times these figures.
"""

from pallas_kernels.problems import KDA, Attention, Problem

_TABLES = 2**20  # lists of blocks to visit, and the compiler's own small buffers


def temporaries(problem: Problem, backend: str) -> int:
    """In bytes, for up to 16,384 tokens and head sizes that need no padding."""
    if isinstance(problem, KDA):
        per_row = _kda(problem, backend)
    elif isinstance(problem, Attention):
        per_row = _attention(problem, backend)
    else:
        return _TABLES
    return _TABLES + problem.batch * problem.length * problem.heads * per_row


def _kda(problem: KDA, backend: str) -> int:
    state = 2 * problem.key_dim * problem.value_dim
    if backend == "tpu":
        return state // 128
    # A state and its gradient for each chunk; decayed q, k and beta k; errors; three triangles.
    return 2 * state // 64 + 2 * (3 * problem.key_dim + problem.value_dim + 3 * 64)


def _attention(problem: Attention, backend: str) -> int:
    if backend == "gpu":
        return 4 * 4  # row statistics
    # Two row statistics. An array whose rows fill whole registers is copied to be transposed, and
    # so is its gradient. There is one of each width for queries, and one for keys.
    copied = 2 * 2 * sum(size for size in (problem.key_dim, problem.value_dim) if size % 128 == 0)
    return 2 * 4 + copied + copied // problem.queries_per_key
