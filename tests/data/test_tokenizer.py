"""Tokenizers, against tiktoken and transformers."""

import base64
import json
from unittest import mock

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from kimijax.data import DataConfig, Source, Tokenizer, load_tokenizer, open_corpus, prepare_corpus
from kimijax.data.sources.files import sample_passages
from kimijax.data.splits.texts import SplitText
from kimijax.data.tokenizer.base import BYTE_ALPHABET
from kimijax.data.tokenizer.kimi import CHAT_TOKENS, SPLIT_PATTERN, kimi_template, with_chat
from kimijax.data.tokenizer.loading import train_bpe
from kimijax.errors import UserError

TEXT = "It's naïve , 路由器Router DON'T  \r\n\n\t12345 🙂 x==y .\n"
SPELLINGS = "<|endoftext|> [EOS]<|im_end|></s>"
FRAGMENTS = [
    *TEXT,
    *SPELLINGS.split(),
    "the",
    "ladder",
    "expert",
    "'s",
    "'LL",
    "e\u0301",
    "ǅ",
    "\u3007",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=30).map("".join)


@pytest.fixture(scope="module")
def bpe(jsonl):
    return train_bpe([(SplitText((Source(path=str(jsonl)),), 0.02), 1.0)], 400)


@pytest.fixture(scope="module")
def ranks(bpe, tmp_path_factory):
    """The trained BPE as tiktoken has it: each token's bytes and its rank."""
    bpe.save(folder := tmp_path_factory.mktemp("bpe"))
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    return {bytes(map(BYTE_ALPHABET.index, token)): rank for token, rank in vocabulary.items()}


def write_tiktoken(folder, ranks):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    return folder / "tiktoken.model"


@pytest.fixture(scope="module")
def kimi(ranks, tmp_path_factory):
    return load_tokenizer(write_tiktoken(tmp_path_factory.mktemp("kimi"), ranks))


@pytest.fixture(scope="module")
def ours(bpe, kimi):
    return [load_tokenizer("bytes"), bpe, kimi]


@pytest.fixture(scope="module")
def auto_tokenizer():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained


def sentencepiece_style():
    """As Llama 2's: marks for spaces, bytes for unknown characters, and a start token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "é", "▁é"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = models.BPE(vocabulary, [("▁", "é")], unk_token="<unk>", byte_fallback=True)
    pipeline = tokenizers.Tokenizer(model)
    pipeline.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pipeline.decoder = decoders.Sequence(steps)
    pipeline.add_special_tokens(pieces[:3])
    pipeline.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return pipeline


@given(texts)
def test_any_text_survives_and_its_bytes_add_up(ours, text):
    for tokenizer in ours:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert tokenizer.token_bytes[ids].sum() == len(text.encode())
        assert tokenizer.token_bytes[ids].all(), "text became a special token"


@given(texts)
def test_the_quick_byte_path_agrees_with_its_pipeline(ours, text):
    (slow,) = Tokenizer.encode_batch(ours[0], [text])
    assert ours[0].encode(text) == slow.tolist() == list(text.encode())


@pytest.fixture(scope="module")
def prefixing():
    """Puts a space before every text, so that no cut is harmless."""
    pipeline = sentencepiece_style()
    pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), pipeline.normalizer])
    return Tokenizer(pipeline, eos="</s>")


@given(st.lists(texts, max_size=3))
def test_encoding_in_pieces_changes_no_id(bpe, kimi, prefixing, batch):
    for tokenizer in (bpe, kimi, prefixing):
        whole = [tokenizer.encode(text) for text in batch]
        with mock.patch("kimijax.data.tokenizer.base._PIECE", 2):
            assert [ids.tolist() for ids in tokenizer.encode_batch(batch)] == whole


def test_part_of_a_character_counts_as_one_byte(ours):
    """A uniform model of bytes scores 8 bits per byte, not 2.67 (nanochat pull request 693)."""
    tokenizer = ours[0]
    ids = tokenizer.encode("é")
    assert ids == [0xC3, 0xA9]
    assert len(ids) * np.log2(256) / tokenizer.token_bytes[ids].sum() == 8.0
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.token_bytes[256]) == (257, 256, 0)


def test_decoding_takes_whatever_a_model_samples(ours):
    assert ours[0].decode(np.array([104, 0xC3, 999, 256])) == "h\ufffd<|endoftext|>"


def test_saving_and_loading_changes_nothing(ours, tmp_path):
    for index, tokenizer in enumerate(ours):
        tokenizer.save(tmp_path / str(index))
        loaded = load_tokenizer(tmp_path / str(index))
        assert type(loaded) is type(tokenizer)
        assert (loaded.fingerprint, loaded.eos_id) == (tokenizer.fingerprint, tokenizer.eos_id)
        assert loaded.encode(TEXT + SPELLINGS) == tokenizer.encode(TEXT + SPELLINGS)
    assert len({tokenizer.fingerprint for tokenizer in ours}) == 3


@pytest.mark.slow
def test_transformers_reads_what_we_save(ours, tmp_path, auto_tokenizer):
    for index, tokenizer in enumerate(ours):
        tokenizer.save(tmp_path / str(index))
        (tmp_path / str(index) / "config.json").write_text('{"model_type": "deepseek_v3"}')
        theirs = auto_tokenizer(tmp_path / str(index))
        ids = theirs(TEXT + SPELLINGS)["input_ids"]
        assert ids == tokenizer.encode(TEXT + SPELLINGS)
        assert theirs.decode(ids) == TEXT + SPELLINGS
        assert (len(theirs), theirs.eos_token_id) == (tokenizer.vocab_size, tokenizer.eos_id)


def test_a_bpe_has_the_size_asked_for_and_compresses(bpe, documents):
    assert (bpe.vocab_size, bpe.eos_id) == (400, 399)
    assert len(bpe.encode(documents[0])) < len(documents[0]) / 2


def test_a_bpe_never_sees_held_out_text(tmp_path):
    (tmp_path / "a.txt").write_text("ab " * 900 + "xy " * 100)
    config = DataConfig(sources=tmp_path / "a.txt", tokenizer="bpe:300", held_out=0.1)
    tokenizer = open_corpus(config).tokenizer
    assert [len(tokenizer.encode(word)) for word in ("ab", "xy")] == [1, 2]


def test_the_sample_is_bounded_and_comes_from_everywhere():
    sample = sample_passages((f"{number:05}" for number in range(10_000)), 5000, limit=100)
    assert len(sample) == 1000
    tenths = np.bincount([int(passage) // 1000 for passage in sample])
    assert tenths == pytest.approx([100] * 10, abs=40)  # Four standard deviations.


@pytest.fixture(scope="module")
def tiktoken_twin(ranks):
    encoding = pytest.importorskip("tiktoken").Encoding
    return encoding("twin", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={})


@given(texts)
def test_a_tiktoken_model_gives_tiktokens_ids(kimi, tiktoken_twin, text):
    assert kimi.encode(text) == tiktoken_twin.encode(text)


def test_kimis_special_tokens_follow_the_ranks(kimi, ranks):
    first = len(ranks)
    assert (kimi.vocab_size, kimi.eos_id) == (first + 256, first + 1)
    spelled = kimi.decode([first, first + 5, first + 17, first + 255])
    assert spelled == f"[BOS]<|reserved_token_{first + 5}|><|im_middle|>[PAD]"


def test_a_models_own_files_are_kept_but_not_its_code(tmp_path, ranks):
    write_tiktoken(tmp_path, ranks)
    settings = {
        "added_tokens_decoder": {len(ranks) + 3: {"content": "[END]", "special": True}},
        "eos_token": {"content": "[END]"},
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "model_max_length": 99,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    load_tokenizer(tmp_path).save(out := tmp_path / "out")
    assert load_tokenizer(out).eos_id == len(ranks) + 3
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    assert not list(out.glob("*.py"))
    saved = json.loads((out / "tokenizer_config.json").read_text())
    assert "auto_map" not in saved
    assert saved["model_max_length"] == 99


def test_byte_fallback_without_the_files_truncation_padding_or_start_token(tmp_path):
    pipeline = sentencepiece_style()
    pipeline.enable_truncation(2)
    pipeline.enable_padding(length=50)
    pipeline.save(str(tmp_path / "mine.json"))
    tokenizer = load_tokenizer(tmp_path / "mine.json")
    ids = tokenizer.encode("é é 路</s>")
    assert tokenizer.token_bytes[ids].tolist() == [2, 3, 1, 1, 1, 1, 1, 1, 1, 1]
    assert tokenizer.decode(ids) == "é é 路</s>"
    assert tokenizer.eos_id == 2


def test_a_unigram_model_cannot_make_eos_from_text():
    pieces = ["<unk>", "</s>", "<", "/", "s", ">"]
    pipeline = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    pipeline.add_special_tokens(pieces[:2])
    assert Tokenizer(pipeline, eos="</s>").encode("s</s>?") == [4, 2, 3, 4, 5, 0]


def test_a_large_vocabulary_without_eos_gains_one_and_wider_shards(tmp_path):
    pipeline = tokenizers.Tokenizer(models.WordLevel({str(n): n for n in range(2**16)}, "0"))
    pipeline.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    pipeline.save(str(tmp_path / "words.json"))
    (tmp_path / "a.txt").write_text("65535 " * 100)
    config = DataConfig(sources=tmp_path / "a.txt", tokenizer=str(tmp_path / "words.json"))
    batch = next(open_corpus(config).train_batches(seed=0, batch_size=1, seq_len=200))
    assert batch.tokens[0, :2].tolist() == [65536, 65535]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "{}", r"tokenizer\.json \("),
        ("tokenizer.model", "\n\x0e\n\x05<unk>", "line 2: .*base64"),
        ("tiktoken.model", "YQ== 0", "ranks"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=rf"^{tmp_path} .*tokenizer\.json"):
        load_tokenizer(tmp_path)
    with pytest.raises(UserError, match=f"tokenizer {tmp_path / name}: "):
        load_tokenizer(tmp_path / name)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_tokenizer(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_hub_tokenizers_agree_with_transformers(name, tmp_path, auto_tokenizer):
    try:
        original = auto_tokenizer(name)
    except OSError:
        pytest.skip("the Hub cannot be reached")
    tokenizer = load_tokenizer(name)
    tokenizer.save(tmp_path)
    saved = auto_tokenizer(tmp_path)
    ids = tokenizer.encode(TEXT)
    assert (
        ids
        == saved(TEXT)["input_ids"]
        == tokenizers.Tokenizer.from_pretrained(name).encode(TEXT).ids
    )
    # transformers 5 rebuilds SmolLM2's pipeline without the step that sets digits apart.
    no_digits = TEXT.replace("12345", "")
    assert tokenizer.encode(no_digits) == original(no_digits)["input_ids"]
    assert tokenizer.token_bytes[ids].sum() == len(TEXT.encode())
    assert tokenizer.eos_id == original.eos_token_id == saved.eos_token_id
    assert tokenizer.token_bytes[tokenizer.encode(SPELLINGS)].sum() == len(SPELLINGS)
    assert saved.chat_template == original.chat_template
    assert load_tokenizer(tmp_path).fingerprint == tokenizer.fingerprint


@given(texts)
def test_control_tokens_come_last_and_change_no_id_of_text(ours, chatting, text):
    for plain, tokenizer in zip(ours, chatting, strict=True):
        assert tokenizer.encode(text + "<think>") == plain.encode(text + "<think>")
        assert tokenizer.eos_id == plain.eos_id


@pytest.fixture(scope="module")
def chatting(ours):
    return [with_chat(tokenizer) for tokenizer in ours]


def test_chat_is_an_opt_in_that_is_saved_with_the_tokenizer(ours, chatting, tmp_path):
    assert ours[0].fingerprint == "d3c6816e9c1d" and ours[0].chat_template is None
    assert [chatting[0].control_ids[name] for name in CHAT_TOKENS] == list(range(257, 273))
    assert chatting[2].fingerprint == ours[2].fingerprint, "Kimi's own has them already"
    load_tokenizer("bytes+chat").save(tmp_path)
    for again in (load_tokenizer(tmp_path), load_tokenizer(f"{tmp_path}+chat")):
        assert again.fingerprint == chatting[0].fingerprint != ours[0].fingerprint
        assert again.chat_template == kimi_template()


def test_a_trained_or_prepared_bpe_gains_control_tokens(jsonl, tmp_path):
    config = DataConfig(sources=jsonl, tokenizer="bpe:300+chat")
    prepare_corpus(config.override({"tokenizer": "bpe:300"}), tmp_path / "plain")
    prepare_corpus(config, tmp_path / "chat")
    corpora = [
        open_corpus(config),
        open_corpus(config.override({"sources": [str(tmp_path / "plain")]})),
        open_corpus(DataConfig(sources=tmp_path / "chat")),
    ]
    assert {corpus.tokenizer.vocab_size for corpus in corpora} == {316}
    assert len({corpus.fingerprint for corpus in corpora}) == 1
