import pytest
from tokenizers import models, trainers

from kimijax.data import Tokenizer, load_tokenizer
from kimijax.data.chat import Chat
from kimijax.data.tokenizer.base import BYTE_ALPHABET, byte_level
from kimijax.data.tokenizer.kimi import SPLIT_PATTERN, kimi_template, with_chat


@pytest.fixture(scope="session")
def bpe():
    pipeline = byte_level(models.BPE(), SPLIT_PATTERN)
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=list(BYTE_ALPHABET), show_progress=False
    )
    pipeline.train_from_iterator([kimi_template(), "How big is Oslo?\n\n" * 9], trainer)
    return Tokenizer(pipeline)


@pytest.fixture(scope="session")
def chats(bpe):
    """Kimi's format over bytes, and over a BPE."""
    return [Chat(load_tokenizer("bytes+chat")), Chat(with_chat(bpe))]


@pytest.fixture(scope="session")
def chat(chats):
    return chats[0]


@pytest.fixture(scope="session")
def in_transformers(tmp_path_factory):
    transformers = pytest.importorskip("transformers")

    def reload(tokenizer):
        tokenizer.save(folder := tmp_path_factory.mktemp("tokenizer"))
        return transformers.AutoTokenizer.from_pretrained(folder)

    return reload
