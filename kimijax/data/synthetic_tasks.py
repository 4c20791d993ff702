"""The synthetic tasks of Kimi Linear (arXiv 2510.26692, section 5.1)."""

import abc

import numpy as np
from jaxtyping import Int
from pydantic import Field, PositiveInt

from kimijax.config.base import Component

SPECIAL_TOKENS = ("<blank>", "<unknown>", "<sep>", "<push>", "<pop>")
BLANK, UNKNOWN, SEP, PUSH, POP = range(len(SPECIAL_TOKENS))
_SHORTEST = 16

Problem = tuple[Int[np.ndarray, " length"], Int[np.ndarray, " length"]]
"""A problem is its tokens and the answer at each, which is BLANK where nothing is scored."""


class TaskConfig(Component):
    """A task's answers are uniform over its `symbols`, so chance accuracy is 1 / `symbols`."""

    symbols: int = Field(64, ge=2)

    @abc.abstractmethod
    def draw(self, rng: np.random.Generator, seq_len: int) -> Problem:
        """Draw a random problem of at most `seq_len` tokens."""

    def vocabulary(self) -> list[str]:
        """Return the spelling of each id: special tokens, symbols, then any keys or stacks."""
        return [*SPECIAL_TOKENS, *map(str, range(self.symbols))]

    def length_fault(self, seq_len: int) -> str | None:
        """Return why problems of this length cannot be drawn, or None if they can."""
        if seq_len < _SHORTEST:
            return f"{seq_len} is too short for a task. Make it {_SHORTEST} or more."
        return None

    @property
    def _first_name(self) -> int:
        return len(SPECIAL_TOKENS) + self.symbols

    def _symbols(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, " count"]:
        return rng.integers(len(SPECIAL_TOKENS), self._first_name, count)


class PalindromeConfig(TaskConfig):
    """A palindrome problem is some symbols, a separator, and the same symbols reversed.

    As in the paper, the first of the reversed symbols is given and the others are predicted.
    """

    kind: str = "palindrome"

    def draw(self, rng: np.random.Generator, seq_len: int) -> Problem:
        symbols = self._symbols(rng, seq_len // 2)
        backwards = symbols[::-1]
        return _after_prompt(symbols, backwards[:-1], backwards[1:])


class RecallConfig(TaskConfig):
    """Multi-query associative recall: keys with their values, a separator, then keys to look up.

    A problem binds `pairs` different keys, by default in its first half. Answers are never shown.
    """

    kind: str = "recall"
    keys: PositiveInt = 512
    pairs: PositiveInt | None = None

    def draw(self, rng: np.random.Generator, seq_len: int) -> Problem:
        pairs = self._pairs(seq_len)
        keys = self._first_name + rng.choice(self.keys, pairs, replace=False)
        values = self._symbols(rng, pairs)
        asked = rng.integers(pairs, size=seq_len - 2 * pairs - 1)
        return _after_prompt(np.column_stack([keys, values]).ravel(), keys[asked], values[asked])

    def vocabulary(self) -> list[str]:
        return [*super().vocabulary(), *(f"key{number}" for number in range(self.keys))]

    def length_fault(self, seq_len: int) -> str | None:
        pairs = self._pairs(seq_len)
        if pairs > self.keys:
            return (
                f"a sequence of {seq_len} binds {pairs} different keys, but there are {self.keys}. "
                "Raise data.task.keys, or lower data.task.pairs."
            )
        if self.pairs and 2 * pairs + 2 > seq_len:
            return (
                f"{seq_len} leaves no room for a query after {pairs} pairs. "
                "Raise it, or lower data.task.pairs."
            )
        return super().length_fault(seq_len)

    def _pairs(self, seq_len: int) -> int:
        return self.pairs or seq_len // 4


class StackConfig(TaskConfig):
    """A stack problem is triples of push or pop, a stack and a symbol. Pops are predicted.

    Each step takes any of the `stacks`, and pops it half of the time unless it is empty.
    """

    kind: str = "stack"
    stacks: PositiveInt = 64

    def draw(self, rng: np.random.Generator, seq_len: int) -> Problem:
        steps = seq_len // 3
        names = self._first_name + rng.integers(self.stacks, size=steps)
        actions, symbols = rng.choice([PUSH, POP], steps), self._symbols(rng, steps)
        contents: dict[int, list[int]] = {}
        for step, name in enumerate(names.tolist()):
            stack = contents.setdefault(name, [])
            if stack and actions[step] == POP:
                symbols[step] = stack.pop()
            else:
                actions[step] = PUSH
                stack.append(symbols[step])
        answers = np.full((steps, 3), BLANK)
        answers[:, 1] = np.where(actions == POP, symbols, BLANK)
        return np.column_stack([actions, names, symbols]).ravel(), answers.ravel()

    def vocabulary(self) -> list[str]:
        return [*super().vocabulary(), *(f"stack{number}" for number in range(self.stacks))]


def _after_prompt(prompt: np.ndarray, questions: np.ndarray, answers: np.ndarray) -> Problem:
    unscored = np.full(len(prompt) + 1, BLANK)
    return np.concatenate([prompt, [SEP], questions]), np.concatenate([unscored, answers])
