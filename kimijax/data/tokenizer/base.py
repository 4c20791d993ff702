"""Text to token ids and back. Every tokenizer is a Hugging Face `tokenizers` pipeline."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsInt, cast

import numpy as np
import tokenizers
from jaxtyping import Int
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from kimijax.config.base import digest
from kimijax.storage.files import write_atomic

EOS = "<|endoftext|>"
"""This is the eos token of the tokenizers that kimijax makes."""

_TEMPLATE = "chat_template.jinja"
_FALLBACK_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_WORD_END = re.compile(r"[^\W\d_](?=[ \n])")
_PIECE = 2**14
_TRIAL = 2**6
_SHORT = 2**10  # Less text is encoded sooner than the library's threads wake.


def _byte_alphabet() -> str:
    """Return the character for each byte in byte-level vocabularies, which GPT-2 introduced."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in printable else next(stand_ins)) for byte in range(256))


BYTE_ALPHABET = _byte_alphabet()


def byte_level(model: models.Model, pattern: str | None = None) -> tokenizers.Tokenizer:
    """Return a lossless pipeline that splits text by `pattern` and runs `model` on its bytes."""
    pipeline = tokenizers.Tokenizer(model)
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pattern:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated"))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(steps)
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


class Tokenizer:
    """A tokenizer adds no tokens, never truncates, and encodes a special token's spelling as text.

    `settings` are those of tokenizer_config.json, and `files` are others to save beside it, such
    as a chat template. The pipeline is changed in place, and gains `eos` if it lacks that token.
    """

    def __init__(
        self,
        pipeline: tokenizers.Tokenizer,
        eos: str = EOS,
        settings: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        if isinstance(pipeline.model, models.BPE):
            pipeline.model.dropout = None
        if eos not in _special_tokens(pipeline).values():
            pipeline.add_special_tokens([eos])
        pipeline.encode_special_tokens = True
        self._pipeline = pipeline
        self._settings = {"split_special_tokens": True} if settings is None else dict(settings)
        self._files = dict(files or {})
        self.eos_id = cast(int, pipeline.token_to_id(eos))
        self.vocab_size: int = max(pipeline.get_vocab().values()) + 1

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[Int[np.ndarray, " tokens"]]:
        """Encode many texts, on all cores."""
        pieces = [list(self._pieces(text)) for text in texts]
        encoded = iter(self._encode_whole([piece for group in pieces for piece in group]))
        joined = [np.concatenate([next(encoded) for _ in group]) for group in pieces]
        return [self._spell_out(ids) if self._is_control[ids].any() else ids for ids in joined]

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """Decode ids. Broken UTF-8 becomes U+FFFD, and ids outside the vocabulary are dropped."""
        known = [token for token in map(int, ids) if 0 <= token < self.vocab_size]
        return self._pipeline.decode(known, skip_special_tokens=False)

    def decode_batch(self, sequences: Sequence[Int[np.ndarray, " tokens"]]) -> list[str]:
        """Decode many sequences of ids within the vocabulary, on all cores."""
        ids = [sequence.tolist() for sequence in sequences]
        return self._pipeline.decode_batch(ids, skip_special_tokens=False)

    def save(self, folder: str | Path) -> None:
        """Write the Hugging Face layout, which `AutoTokenizer` loads without running any code."""
        settings = {
            "clean_up_tokenization_spaces": False,
            **self._settings,
            # A model's own class may rebuild the pipeline. This one takes the file as it is.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self._pipeline.id_to_token(self.eos_id),
        }
        settings.pop("auto_map", None)
        for name, content in self._files.items():
            write_atomic(Path(folder, name), content)
        write_atomic(Path(folder, "tokenizer_config.json"), json.dumps(settings, indent=2) + "\n")
        write_atomic(Path(folder, "tokenizer.json"), self.to_json())

    def to_json(self) -> str:
        """Return the content of its tokenizer.json."""
        return self._pipeline.to_str()

    def extended(self, tokens: Sequence[AddedToken], template: str | None = None) -> "Tokenizer":
        """Return a copy with more added tokens, and perhaps another chat template. Old ids stay."""
        pipeline = tokenizers.Tokenizer.from_str(self._pipeline.to_str())
        pipeline.add_tokens(list(tokens))
        settings, files = dict(self._settings), dict(self._files)
        if template is not None:
            files = {name: data for name, data in files.items() if "chat_template" not in name}
            files[_TEMPLATE] = template.encode()
            settings.pop("chat_template", None)
            # transformers tokenizes what a template writes as one text, control tokens and all.
            settings["split_special_tokens"] = False
        # Text never gives a special token, so a subclass's way to encode it still holds.
        kind = type(self) if all(token.special for token in tokens) else Tokenizer
        return kind(pipeline, self.spellings["eos_token"], settings, files)

    @cached_property
    def added_tokens(self) -> dict[int, AddedToken]:
        return self._pipeline.get_added_tokens_decoder()

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """The ids of the special tokens, by their spelling."""
        return {token: index for index, token in _special_tokens(self._pipeline).items()}

    @cached_property
    def spellings(self) -> dict[str, str]:
        """The spellings of `eos_token`, `bos_token` and the other tokens that the settings name."""
        named = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token")
        }
        named["eos_token"] = self._pipeline.id_to_token(self.eos_id)
        return {name: token for name, token in named.items() if isinstance(token, str)}

    @cached_property
    def chat_template(self) -> str | None:
        """The Jinja source, from any of the places in which transformers has kept it."""
        if _TEMPLATE in self._files:
            return self._files[_TEMPLATE].decode("utf-8-sig")
        beside = json.loads(self._files.get("chat_template.json", "{}"))
        found: Any = beside.get("chat_template") or self._settings.get("chat_template")
        if isinstance(found, list):
            return next((entry["template"] for entry in found if entry["name"] == "default"), None)
        return found

    @cached_property
    def opening(self) -> list[int]:
        """The ids that the pipeline's own rules would put before a text, such as Llama's bos."""
        trial = self._pipeline.encode("a", add_special_tokens=True)
        return trial.ids[: [*trial.special_tokens_mask, 0].index(0)]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the rules and the vocabulary, wherever they were loaded from."""
        layout = json.loads(self._pipeline.to_str())
        rules = [layout[key] for key in ("normalizer", "pre_tokenizer", "model")]
        added = [
            (token["id"], token["content"], token["special"]) for token in layout["added_tokens"]
        ]
        return digest([rules, added, self.eos_id])

    @cached_property
    def token_bytes(self) -> Int[np.ndarray, " vocab"]:
        """How many bytes of text each token stands for, and 0 for those that text never gives.

        Decoding tokens one by one would not do: part of a character decodes to the three bytes of
        U+FFFD, which flatters bits per byte.
        """
        layout = json.loads(self._pipeline.to_str())
        steps = json.dumps([layout["pre_tokenizer"], layout["decoder"]])
        is_byte_level = '"type": "ByteLevel"' in steps
        lengths = np.zeros(self.vocab_size, np.int32)
        for token, index in self._pipeline.get_vocab(with_added_tokens=False).items():
            lengths[index] = len(token) if is_byte_level else _piece_bytes(token, layout["model"])
        for token in layout["added_tokens"]:
            text = token["content"] if is_byte_level else token["content"].replace("▁", " ")
            lengths[token["id"]] = 1 if token["special"] else len(text.encode())
        lengths[self._is_control] = 0
        return lengths

    def _encode_whole(self, texts: list[str]) -> list[Int[np.ndarray, " tokens"]]:
        if sum(map(len, texts)) < _SHORT:
            encodings = [self._pipeline.encode(text, add_special_tokens=False) for text in texts]
        else:
            encodings = self._pipeline.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _pieces(self, text: str) -> Iterator[str]:
        """Cut a long text at ends of words, where a trial shows that the cut changes no id.

        The library takes hundreds of bytes of memory per character of a text, and one core.
        """
        start = searched = 0
        while word_end := _WORD_END.search(text, searched + _PIECE):
            searched = cut = word_end.end()
            before, after = text[max(cut - _TRIAL, 0) : cut], text[cut : cut + _TRIAL]
            left, right, both = self._encode_whole([before, after, before + after])
            if [*left, *right] == [*both]:
                yield text[start:cut]
                start = cut
        yield text[start:]

    @cached_property
    def _is_control(self) -> np.ndarray:
        """A mask of the special tokens that text must never become: all but the unknown token."""
        model = self._pipeline.model
        unknown = getattr(model, "unk_token", None)
        if isinstance(model, models.Unigram):
            index = json.loads(self._pipeline.to_str())["model"]["unk_id"]
            unknown = None if index is None else self._pipeline.id_to_token(index)
        mask = np.zeros(self.vocab_size, bool)
        for index, token in _special_tokens(self._pipeline).items():
            mask[index] = token != unknown
        return mask

    def _spell_out(self, encoded: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, " more_tokens"]:
        """Re-encode as characters the special tokens that Unigram and word models can emit."""
        ids = []
        for index in encoded.tolist():
            if not self._is_control[index]:
                ids.append(index)
                continue
            for character in self._pipeline.id_to_token(index) or "":
                pieces = self._pipeline.model.tokenize(character)
                ids.extend(piece.id for piece in pieces if not self._is_control[piece.id])
        return np.array(ids, np.int32)


class ByteTokenizer(Tokenizer):
    """In this tokenizer, ids 0 to 255 are the bytes of UTF-8, and 256 is eos."""

    def __init__(self, pipeline: tokenizers.Tokenizer | None = None, *rest: Any) -> None:
        vocabulary = {character: byte for byte, character in enumerate(BYTE_ALPHABET)}
        super().__init__(pipeline or byte_level(models.BPE(vocabulary, [])), *rest)

    def encode_batch(self, texts: Sequence[str]) -> list[Int[np.ndarray, " tokens"]]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _special_tokens(pipeline: tokenizers.Tokenizer) -> dict[int, str]:
    added = pipeline.get_added_tokens_decoder()
    return {index: token.content for index, token in added.items() if token.special}


def _piece_bytes(piece: str, model: Mapping[str, Any]) -> int:
    """Count the bytes of a token in a vocabulary that is written as text, with space markers."""
    if model.get("byte_fallback") and _FALLBACK_BYTE.fullmatch(piece):
        return 1
    if prefix := model.get("continuing_subword_prefix"):
        piece = piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}"
    if suffix := model.get("end_of_word_suffix"):
        piece = piece.replace(suffix, " ")
    return len(piece.replace("▁", " ").encode())
