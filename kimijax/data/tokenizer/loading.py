"""Loading a tokenizer from a file, a model folder or the Hub. Code found there is never run."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from kimijax.data.config import BYTES, CHAT
from kimijax.data.sources.readers import well_formed
from kimijax.data.tokenizer.base import EOS, ByteTokenizer, Tokenizer
from kimijax.data.tokenizer.kimi import read_tiktoken, with_chat
from kimijax.errors import UserError
from kimijax.storage.files import as_path, is_remote
from kimijax.storage.gcs import local_copy
from kimijax.storage.text import read_text

_VOCABULARIES = ("tokenizer.json", "tiktoken.model")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_KEPT_FILES = (
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tiktoken.model",
)
_FETCHED = (*_VOCABULARIES, *_SETTINGS, *_KEPT_FILES)
_USUAL_EOS = (EOS, "<|end_of_text|>", "[EOS]", "</s>", "<eos>", "[SEP]")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_CHOICES = "Give bytes, bpe:N, a tokenizer.json, a tiktoken.model, their folder or a Hub name."


def load_tokenizer(spec: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer.json, a tiktoken.model, a folder that holds one, or a Hub name.

    `+chat` after any of these adds Kimi's control tokens and chat template.
    """
    if isinstance(spec, str) and spec.endswith(CHAT) and not Path(spec).exists():
        return with_chat(load_tokenizer(spec.removesuffix(CHAT)))
    if spec == BYTES:
        return ByteTokenizer()
    path = _locate(spec)
    # A file of another name is not the one that the settings in its folder describe.
    folder = path.parent if path.name in _VOCABULARIES else None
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
    path = as_path(spec)
    if is_remote(path) and path.suffix in (".json", ".model"):
        path = local_copy(path.parent, {path.name, *_FETCHED}) / path.name
    elif is_remote(path):
        path = local_copy(path, _FETCHED)
    if path.is_file():
        return path
    if not path.is_dir():
        if str(spec).startswith("bpe:"):
            raise UserError(f"{spec} is trained on a corpus. Give the folder that it was saved in.")
        is_name = isinstance(spec, str) and _HUB_NAME.fullmatch(spec)
        if not is_name or path.suffix in (".json", ".model"):
            raise UserError(f"tokenizer {spec}: no such file or folder. {_CHOICES}")
        path = _download(str(spec))
    for name in _VOCABULARIES:
        if (path / name).is_file():
            return path / name
    raise UserError(f"{spec} holds no tokenizer.json or tiktoken.model. {_CHOICES}")


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(_FETCHED)))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise UserError(
            f"tokenizer {name} is no file or folder, and the Hub did not give it "
            f"({str(error).strip().splitlines()[0]}). {_CHOICES}"
        ) from error


def _read_pipeline(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"{path} is not a valid tokenizer.json ({error}). {_CHOICES}") from error


def _read_settings(folder: Path | None, name: str) -> dict[str, Any]:
    if folder is None or not (path := folder / name).is_file():
        return {}
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Download it again.") from error


def _find_eos(pipeline: tokenizers.Tokenizer, folder: Path | None) -> str:
    """The eos token that the folder declares, else one of the usual ones, else a new one."""
    for name in _SETTINGS:
        settings = _read_settings(folder, name)
        token = settings.get("eos_token")
        if isinstance(token, dict):
            token = token.get("content")
        index = settings.get("eos_token_id")
        if token is None and isinstance(index, int) and 0 <= index < 2**32:
            token = pipeline.id_to_token(index)
        if (
            isinstance(token, str)
            and token == well_formed(token)
            and pipeline.token_to_id(token) is not None
        ):
            return token
    return next((token for token in _USUAL_EOS if pipeline.token_to_id(token) is not None), EOS)
