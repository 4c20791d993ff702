"""Training a byte-level BPE on a sample of the training split."""

import logging
from collections.abc import Iterable, Sequence

from tokenizers import models, trainers

from kimijax.data.sources.documents import sample_passages
from kimijax.data.tokenizer.base import BYTE_ALPHABET, Tokenizer, byte_level
from kimijax.data.tokenizer.kimi import SPLIT_PATTERN

logger = logging.getLogger(__name__)


_SAMPLE_PER_TOKEN = 1000
_SMALLEST_SAMPLE = 2**22
_PASSAGE = 2**12


def train_bpe(
    texts: Sequence[tuple[Iterable[tuple[str, bool]], float]], vocab_size: int
) -> Tokenizer:
    """Train on texts of (document, is held out) pairs, each by its weight. The last id is eos."""
    budget = max(_SAMPLE_PER_TOKEN * vocab_size, _SMALLEST_SAMPLE)
    logger.info("Training a BPE of %d tokens", vocab_size)
    passages, total = [], sum(weight for _, weight in texts)
    for text, weight in texts:
        training = (document for document, is_held_out in text if not is_held_out)
        passages += sample_passages(training, int(budget * weight / total), _PASSAGE)

    pipeline = byte_level(models.BPE(), SPLIT_PATTERN)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - 1, initial_alphabet=list(BYTE_ALPHABET), show_progress=False
    )
    pipeline.train_from_iterator(passages, trainer)
    tokenizer = Tokenizer(pipeline)
    if tokenizer.vocab_size < vocab_size:
        logger.warning("The text gives only %d of %d tokens.", tokenizer.vocab_size, vocab_size)
    return tokenizer
