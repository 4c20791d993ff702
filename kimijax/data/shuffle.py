"""A random permutation that is computed one index at a time, with no table.

Grain has one, but in version 0.2.19 it drops an index at some lengths (65,537), and its successive
differences are measurably less varied than chance. Owning it also pins the order across versions.
"""

import hashlib

_ROUNDS = 8


def permuted(index: int, length: int, key: str) -> int:
    """Where the permutation of `range(length)` that `key` selects sends `index`.

    A Feistel network permutes the numbers of an even count of bits. Applying it again until the
    result is below `length` restricts it to that range, in fewer than four tries on average.
    """
    half = max((length - 1).bit_length() + 1, 2) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        index = left << half | right
        if index < length:
            return index
