"""Loading a tokenizer from a file, a model folder or the Hub, or training a byte-level BPE.

Code that comes with a tokenizer is never run.
"""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, trainers

from kimijax.data.config import BYTES, CHAT
from kimijax.data.sources.files import sample_passages
from kimijax.data.sources.readers import well_formed
from kimijax.data.tokenizer.base import BYTE_ALPHABET, EOS, ByteTokenizer, Tokenizer, byte_level
from kimijax.data.tokenizer.kimi import SPLIT_PATTERN, read_tiktoken, with_chat
from kimijax.errors import UserError
from kimijax.storage import hub
from kimijax.storage.files import as_path
from kimijax.storage.gcs import local_copy
from kimijax.storage.text import read_json, read_text

logger = logging.getLogger(__name__)

VOCABULARIES = ("tokenizer.json", "tiktoken.model")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_KEPT_FILES = (
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tiktoken.model",
)
_FETCHED = (*VOCABULARIES, *_SETTINGS, *_KEPT_FILES)
_USUAL_EOS = (EOS, "<|end_of_text|>", "[EOS]", "</s>", "<eos>", "[SEP]")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_CHOICES = "Give bytes, bpe:N, a tokenizer.json, a tiktoken.model, their folder or a Hub name."

_SAMPLE_PER_TOKEN = 1000
_SMALLEST_SAMPLE = 2**22
_PASSAGE = 2**12


def load_tokenizer(spec: str | Path) -> Tokenizer:
    """Load `bytes`, a tokenizer.json, a tiktoken.model, a folder that holds one, or a Hub name.

    `+chat` after any of these adds Kimi's control tokens and chat template.
    """
    if isinstance(spec, str) and spec.endswith(CHAT) and not Path(spec).exists():
        return with_chat(load_tokenizer(spec.removesuffix(CHAT)))
    if spec == BYTES:
        return ByteTokenizer()
    path = _locate(spec)
    # A file of another name is not the one that the settings in its folder describe.
    folder = path.parent if path.name in VOCABULARIES else None
    settings = _read_settings(folder, "tokenizer_config.json")
    pipeline = _read_pipeline(path) if path.suffix == ".json" else read_tiktoken(path, settings)
    kept = [file for pattern in _KEPT_FILES for file in folder.glob(pattern)] if folder else []
    files = {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in kept}
    tokenizer = Tokenizer(pipeline, _find_eos(pipeline, folder), settings or None, files)
    if tokenizer.vocab_size == 257 and not files and "chat_template" not in settings:
        quicker = ByteTokenizer()
        return quicker if quicker.fingerprint == tokenizer.fingerprint else tokenizer
    return tokenizer


def _locate(spec: str | Path) -> Path:
    """Return the local file that holds the vocabulary."""
    path = as_path(spec)
    if names_file := path.suffix in (".json", ".model"):
        path = local_copy(path.parent, {path.name, *_FETCHED}) / path.name
    else:
        path = local_copy(path, _FETCHED)
    if path.is_file():
        return path
    if not path.is_dir():
        if str(spec).startswith("bpe:"):
            raise UserError(f"{spec} is trained on a corpus. Give the folder that it was saved in.")
        if names_file or not (isinstance(spec, str) and _HUB_NAME.fullmatch(spec)):
            raise UserError(f"tokenizer {spec}: no such file or folder. {_CHOICES}")
        path = hub.download(spec, _FETCHED, f"It is no local tokenizer either. {_CHOICES}")
    for name in VOCABULARIES:
        if (path / name).is_file():
            return path / name
    raise UserError(f"{spec} holds no tokenizer.json or tiktoken.model. {_CHOICES}")


def _read_pipeline(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"{path} is not a valid tokenizer.json ({error}). {_CHOICES}") from error


def _read_settings(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).is_file() else {}


def _find_eos(pipeline: tokenizers.Tokenizer, folder: Path | None) -> str:
    """Return the eos token that the folder declares, or else a usual one, or else a new one."""
    for name in _SETTINGS:
        settings = _read_settings(folder, name)
        token = settings.get("eos_token")
        if isinstance(token, dict):
            token = token.get("content")
        index = settings.get("eos_token_id")
        if token is None and isinstance(index, int) and 0 <= index < 2**32:
            token = pipeline.id_to_token(index)
        if isinstance(token, str) and pipeline.token_to_id(token := well_formed(token)) is not None:
            return token
    return next((token for token in _USUAL_EOS if pipeline.token_to_id(token) is not None), EOS)


def train_bpe(
    texts: Collection[tuple[Iterable[tuple[str, bool]], float]], vocab_size: int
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
