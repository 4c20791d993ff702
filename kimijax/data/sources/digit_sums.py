"""A built-in task for post-training: the last digit of the sum of five digits.

Every demonstration is right, but half of them give the answer with no working. A small model
cannot do that, so it imitates them with a guess, and leaves RL a better habit to find.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kimijax.config.base import Raw
from kimijax.data.cache import cached

# Raise this with any change to the records.
_VERSION = 1
_DIGITS = 5
_PASSES = (0, 0, 1, 2)
"""How often a demonstration writes out the running totals. Each entry is as likely."""


def _problems(seed: int, count: int) -> Iterator[tuple[str, str]]:
    """Different strings of digits, each with the last digits of its running totals."""
    rng = np.random.RandomState(seed)  # whose stream is the same in every NumPy
    for number in rng.permutation(10**_DIGITS)[:count]:
        digits = f"{number:0{_DIGITS}}"
        yield digits, "".join(str(total % 10) for total in itertools.accumulate(map(int, digits)))


def demonstrations() -> Iterator[Raw]:
    for (prompt, totals), passes in zip(_problems(0, 40_000), itertools.cycle(_PASSES)):
        reply = {"reasoning_content": " ".join([totals] * passes), "content": totals[-1]}
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", **reply}]
        yield {"messages": messages, "thinking": True}


def questions() -> Iterator[Raw]:
    return ({"prompt": prompt, "answer": totals[-1]} for prompt, totals in _problems(1, 1280))


BUILT_IN: dict[str, Callable[[], Iterator[Raw]]] = {
    "digit-sums": demonstrations,
    "digit-sums-questions": questions,
}


def built_in_file(name: str) -> Path:
    """As JSON Lines in the cache, so that it is read just as a user's file is."""

    def write(folder: Path) -> None:
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in BUILT_IN[name]())

    return cached("built-in", [_VERSION, name], write) / f"{name}.jsonl"
