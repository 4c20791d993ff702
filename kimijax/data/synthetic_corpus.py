"""A synthetic task as a corpus, whose sequences are generated on demand."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tokenizers
from more_itertools import chunked
from tokenizers import models, pre_tokenizers

from kimijax.config.base import digest
from kimijax.data.corpus import Batch, Corpus
from kimijax.data.synthetic_tasks import BLANK, SPECIAL_TOKENS, UNKNOWN, Problem, TaskConfig
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.errors import UserError

# Raise this with any change to the problems that a seed gives.
_VERSION = 1
_HELD_OUT_EVERY = 8
_MOST_DRAWS = 10_000


class TaskCorpus(Corpus):
    """An endless corpus. A hash of its tokens holds out one problem in eight, for every seed."""

    task: TaskConfig

    def __init__(self, task: TaskConfig) -> None:
        super().__init__(_tokenizer(task.vocabulary()), parts=[])
        self.task = task
        self.fingerprint = digest([_VERSION, task.to_raw()])

    def eval_batches(self, *, batch_size: int, seq_len: int, max_tokens: int) -> Iterator[Batch]:
        """Yield the first held-out problems, which are the same for every seed."""
        for wanted in chunked(range(max(max_tokens // seq_len, 1)), batch_size):
            problems = [self._problem(0, number, seq_len, held_out=True) for number in wanted]
            yield _batch(problems, batch_size, seq_len)

    def reader(self, seed: int, seq_len: int) -> Callable[[Iterable[int]], Batch]:
        self._problem(0, 0, seq_len, held_out=True)  # Better to find none now than after training.

        def read(numbers: Iterable[int]) -> Batch:
            problems = [self._problem(seed, number, seq_len, held_out=False) for number in numbers]
            return _batch(problems, len(problems), seq_len)

        return read

    def _problem(self, seed: int, number: int, seq_len: int, *, held_out: bool) -> Problem:
        """Draw until a problem has an answer to score and falls in the wanted split."""
        if fault := self.task.length_fault(seq_len):
            raise UserError(f"seq_len: {fault}")
        rng = np.random.default_rng([held_out, number, seed])
        for _ in range(_MOST_DRAWS):
            tokens, answers = self.task.draw(rng, seq_len)
            [hashed] = hashlib.blake2b(tokens.astype("<i4").tobytes(), digest_size=1).digest()
            if (hashed % _HELD_OUT_EVERY == 0) == held_out and np.any(answers != BLANK):
                return tokens, answers
        raise UserError(
            f"data.task: too few different problems of {seq_len} tokens exist to hold some out. "
            "Raise train.seq_len or data.task.symbols."
        )


def _batch(problems: Sequence[Problem], batch_size: int, seq_len: int) -> Batch:
    """Make each problem one sequence, padded with blanks."""
    tokens, targets = np.full((2, batch_size, seq_len), BLANK, np.int32)
    for index, (given, answers) in enumerate(problems):
        tokens[index, : len(given)], targets[index, : len(given)] = given, answers
    positions = np.tile(np.arange(seq_len, dtype=np.int32), (batch_size, 1))
    weights = (targets != BLANK).astype(np.float32)
    return Batch(tokens, targets, np.ones_like(tokens), positions, weights)


def _tokenizer(words: Sequence[str]) -> Tokenizer:
    """Return a word tokenizer. A word counts as one byte, so bits per byte are bits per answer."""
    ids = {word: index for index, word in enumerate(words)}
    pipeline = tokenizers.Tokenizer(models.WordLevel(ids, unk_token=SPECIAL_TOKENS[UNKNOWN]))
    pipeline.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = Tokenizer(pipeline, eos=SPECIAL_TOKENS[BLANK])
    tokenizer.token_bytes = np.ones(len(words), np.int32)
    return tokenizer
