"""From raw text to packed batches: sources, tokenizers, token shards and their order."""

from kimijax.data.common_set import CommonText, common_text
from kimijax.data.config import DataConfig, Source, TaskSetConfig, TextSetConfig
from kimijax.data.corpus import AnyBatch, Batch, Corpus, MediaBatch
from kimijax.data.media.store import media_prompt
from kimijax.data.prepare import open_corpus, prepare_corpus
from kimijax.data.sources.files import read_documents
from kimijax.data.tokenizer.base import Tokenizer
from kimijax.data.tokenizer.loading import load_tokenizer

__all__ = [
    "AnyBatch",
    "Batch",
    "CommonText",
    "Corpus",
    "DataConfig",
    "MediaBatch",
    "Source",
    "TaskSetConfig",
    "TextSetConfig",
    "Tokenizer",
    "common_text",
    "load_tokenizer",
    "media_prompt",
    "open_corpus",
    "prepare_corpus",
    "read_documents",
]
