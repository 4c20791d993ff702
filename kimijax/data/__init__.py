"""From raw text to packed batches: sources, tokenizers, token shards and their order."""

from kimijax.data.batches import Batch
from kimijax.data.config import DataConfig, Source
from kimijax.data.corpus import Corpus
from kimijax.data.documents import read_documents
from kimijax.data.store import open_corpus, prepare_corpus
from kimijax.data.tokenizer import Tokenizer
from kimijax.data.tokenizer_files import load_tokenizer

__all__ = [
    "Batch",
    "Corpus",
    "DataConfig",
    "Source",
    "Tokenizer",
    "load_tokenizer",
    "open_corpus",
    "prepare_corpus",
    "read_documents",
]
