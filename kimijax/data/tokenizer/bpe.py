"""Training a byte-level BPE on a sample of the training split."""

import logging
from collections.abc import Iterable, Mapping
from typing import TypeVar

from tokenizers import models, trainers

from kimijax.data.sources.sampling import sample_passages
from kimijax.data.tokenizer.base import BYTE_ALPHABET, Tokenizer, byte_level
from kimijax.data.tokenizer.kimi import SPLIT_PATTERN

logger = logging.getLogger(__name__)

Text = TypeVar("Text", bound=Iterable[tuple[str, bool]])
"""Documents, each with whether it is held out."""

_SAMPLE_PER_TOKEN = 1000
_SMALLEST_SAMPLE = 2**22
_PASSAGE = 2**12


def train_bpe(texts: Mapping[Text, float], vocab_size: int) -> Tokenizer:
    """Learn from each text in proportion to its weight. The last id is eos."""
    budget = max(_SAMPLE_PER_TOKEN * vocab_size, _SMALLEST_SAMPLE)
    passages = []
    for text, weight in texts.items():
        training = (document for document, is_held_out in text if not is_held_out)
        share = int(budget * weight / sum(texts.values()))
        passages += sample_passages(training, share, _PASSAGE)

    pipeline = byte_level(models.BPE(), SPLIT_PATTERN)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - 1, initial_alphabet=list(BYTE_ALPHABET), show_progress=False
    )
    pipeline.train_from_iterator(passages, trainer)
    tokenizer = Tokenizer(pipeline)
    if tokenizer.vocab_size < vocab_size:
        logger.warning("The text gives only %d of %d tokens.", tokenizer.vocab_size, vocab_size)
    return tokenizer
