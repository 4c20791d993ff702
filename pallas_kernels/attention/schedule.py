"""The block-sparse schedule says which blocks of logits a mask hides, wholly or in part."""

import jax.numpy as jnp

from pallas_kernels.common.types import Array, Bool, Int


def visibility(
    segment_ids: Int[Array, "B T"], query_block: int, key_block: int, causal: bool
) -> tuple[Bool[Array, "B queries keys"], Bool[Array, "B queries keys"]]:
    """Return, for each block of logits, whether some pair may be visible and whether all are.

    Blocks are compared by their ranges of ids. That is exact where ids rise or fall along the
    sequence; in any other order, it may keep a block that the mask then hides. A block whose keys
    run past the end of the sequence is never wholly visible.
    """
    length = segment_ids.shape[1]
    q_low, q_high = (x[:, :, None] for x in _ranges(segment_ids, query_block))
    k_low, k_high = (x[:, None, :] for x in _ranges(segment_ids, key_block))
    first_query = jnp.arange(0, length, query_block)[:, None]
    first_key = jnp.arange(0, length, key_block)
    some = (q_low <= k_high) & (k_low <= q_high)
    every = (q_low == k_high) & (k_low == q_high) & (first_key + key_block <= length)
    if causal:
        some &= first_key < first_query + query_block
        every &= first_key + key_block - 1 <= first_query
    return some, every


def _ranges(
    ids: Int[Array, "B T"], block: int
) -> tuple[Int[Array, "B blocks"], Int[Array, "B blocks"]]:
    ids = jnp.pad(ids, ((0, 0), (0, -ids.shape[1] % block)), mode="edge")
    ids = ids.reshape(len(ids), -1, block)
    return ids.min(axis=-1), ids.max(axis=-1)
