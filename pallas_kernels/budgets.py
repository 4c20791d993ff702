"""The temporary memory that both passes of each Pallas back end ought to need, in bfloat16.

Arguments and results are not counted. The tests hold the compilers to 1.5 times these figures.
"""

from pallas_kernels.problems import KDA, Attention, Problem

_TABLES = 2**20  # lists of blocks to visit, and the compiler's own small buffers


def temporaries(problem: Problem, backend: str) -> int:
    """In bytes, for head sizes that need no padding."""
    if not isinstance(problem, KDA | Attention):
        return _TABLES
    per_head = _kda if isinstance(problem, KDA) else _attention
    rows = problem.batch * problem.length * problem.heads
    return _TABLES + rows * per_head(backend, problem.key_dim, problem.value_dim)


def _kda(backend: str, key_dim: int, value_dim: int) -> int:
    state = 2 * key_dim * value_dim
    if backend == "tpu":
        return state // 128
    # A state and its gradient for each chunk; decayed q, k and beta k; errors; three triangles.
    return 2 * state // 64 + 2 * (3 * key_dim + value_dim + 3 * 64)


def _attention(backend: str, key_dim: int, value_dim: int) -> int:
    if backend == "gpu":
        return 4 * 4  # row statistics
    # Two row statistics, and one transposed copy of each array whose rows fill whole registers.
    return 2 * 4 + 2 * (3 * value_dim + 2 * key_dim * (key_dim % 128 == 0))
