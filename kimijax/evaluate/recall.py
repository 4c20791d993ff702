"""Needle-in-a-haystack recall, with one key and with several, as in RULER (arXiv 2404.06654)."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jaxtyping import Int

from kimijax.data import Tokenizer
from kimijax.errors import UserError
from kimijax.evaluate.windows import Window, WindowScore
from kimijax.runs.long_context import Recall

logger = logging.getLogger(__name__)

FACTS = {"needle": 1, "multi_key": 4}  # how many each task hides, of which it asks for one

FILLER = (
    "The tide came in and went out again. A ferry crossed the bay, and the gulls followed it. "
    "By noon the wind had dropped. Someone was mending a net on the pier. "
)

_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_MOST_LENGTHS = 5
_KEYS = (
    "otter",
    "maple",
    "comet",
    "violin",
    "tulip",
    "badger",
    "anchor",
    "lemon",
    "camel",
    "wagon",
)
_CUE = "\nThe code for the {key} is "

Tokens = Int[np.ndarray, " length"]


@dataclasses.dataclass(frozen=True)
class NeedlePrompts:
    """Each prompt begins with `start`, and is padded out with a stretch of `haystack`."""

    tokenizer: Tokenizer
    start: int
    haystack: Tokens

    def draw(self, facts: int, length: int, depth: float, trial: int) -> Window:
        """Return `length` inputs that end with the answer. A trial always has the same facts.

        `depth` is the share of the other text that comes before the fact that is asked for.
        """
        rng = np.random.default_rng([facts, trial])
        needles, ending, scored = self._parts(rng, facts)
        room = length - sum(map(len, [*needles, ending]))
        hay = self.haystack.take(rng.integers(len(self.haystack)) + np.arange(room), mode="wrap")
        places = np.round(room * np.append(depth, rng.random(facts - 1))).astype(int)
        order = np.argsort(places, kind="stable")
        inserted = [*(needles[i] for i in order), ending]
        pieces = zip(np.split(hay, places[order]), inserted, strict=True)
        tokens = np.concatenate([[self.start], *itertools.chain(*pieces)], dtype=np.int32)
        return Window(tokens, scored)

    def lengths(self, longest: int, trials: int) -> list[int]:
        """Return `longest` and its halves, as far as every prompt fits."""
        needed = 0
        for facts, trial in itertools.product(FACTS.values(), range(trials)):
            needles, ending, _ = self._parts(np.random.default_rng([facts, trial]), facts)
            needed = max(needed, sum(map(len, [*needles, ending])))
        if longest < needed:
            raise UserError(
                f"--recall: the facts and the question take {needed} tokens, more than the window "
                f"of {longest}. Raise --seq-len."
            )
        return [n for halved in range(_MOST_LENGTHS) if (n := longest >> halved) >= needed][::-1]

    def _parts(self, rng: np.random.Generator, facts: int) -> tuple[list[Tokens], Tokens, int]:
        """Return the facts, the question for the first with its answer, and the answer's length."""
        cues = [_CUE.format(key=key) for key in rng.choice(_KEYS, facts, replace=False)]
        codes = 100_000 + rng.choice(900_000, facts, replace=False)
        sentences = [f"{cue}{code}.\n" for cue, code in zip(cues, codes, strict=True)]
        texts = [*sentences, cues[0], f"{cues[0]}{codes[0]}"]
        *needles, cue, ending = self.tokenizer.encode_batch(texts)
        # Some tokenizers join the space to the first digit, which then belongs to the answer.
        given = np.cumprod([a == b for a, b in zip(cue, ending[:-1], strict=False)]).sum()
        return needles, ending, len(ending) - int(given)


def measure_recall(
    score: Callable[[Iterable[Window]], Iterator[WindowScore]],
    prompts: NeedlePrompts,
    lengths: list[int],
    trials: int,
) -> dict[str, Recall]:
    """Count an answer as correct if greedy decoding would produce each of its tokens."""

    def drawn(task: str, facts: int) -> Iterator[Window]:
        for length in lengths:
            logger.info("Scoring %s recall at %d tokens", task.replace("_", "-"), length)
            for depth, trial in itertools.product(_DEPTHS, range(trials)):
                yield prompts.draw(facts, length, depth, trial)

    found = {}
    for task, facts in FACTS.items():
        scores = score(drawn(task, facts))
        outcomes = np.array([(each.correct.all(), each.losses.sum()) for each in scores], float)
        accuracy, nats = outcomes.T.reshape(2, len(lengths), len(_DEPTHS), trials).mean(-1).tolist()
        loss = [[x if math.isfinite(x) else None for x in row] for row in nats]
        found[task] = Recall(
            lengths=lengths, depths=list(_DEPTHS), trials=trials, accuracy=accuracy, loss=loss
        )
    return found
