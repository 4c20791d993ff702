"""Kimi's tokenizer: its split pattern, its control tokens, and its tiktoken.model as a pipeline."""

import base64
import importlib.resources
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from kimijax.data.tokenizer.base import BYTE_ALPHABET, Tokenizer, byte_level
from kimijax.errors import UserError
from kimijax.storage.text import read_text

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_OPENER = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"

SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_OPENER}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_OPENER}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
"""Tokens never cross the matches of this pattern."""

_SPECIAL_SLOTS = 256

# Kimi K2.5's names, by slot. They serve when no tokenizer_config.json gives a model's own.
_SLOT_NAMES = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|im_end|>",
    3: "<|im_user|>",
    4: "<|im_assistant|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    9: "[EOT]",
    10: "<|im_system|>",
    11: "<|tool_calls_section_begin|>",
    12: "<|tool_calls_section_end|>",
    13: "<|tool_call_begin|>",
    14: "<|tool_call_argument_begin|>",
    15: "<|tool_call_end|>",
    17: "<|im_middle|>",
    18: "<|media_begin|>",
    19: "<|media_content|>",
    20: "<|media_end|>",
    21: "<|media_pad|>",
    22: "<think>",
    23: "</think>",
    254: "[UNK]",
    255: "[PAD]",
}

CHAT_TOKENS = tuple(_SLOT_NAMES[slot] for slot in (2, 3, 4, *range(10, 16), *range(17, 24)))
"""These control tokens mark messages, tool calls, media and reasoning. The order fixes ids."""


def kimi_template() -> str:
    return importlib.resources.files(__package__).joinpath("kimi_chat.jinja").read_text("utf-8")


def with_chat(tokenizer: Tokenizer) -> Tokenizer:
    """Add Kimi's chat template, and append those of its control tokens that are missing."""
    missing = [name for name in CHAT_TOKENS if name not in tokenizer.control_ids]
    tokens = [AddedToken(name, special=True, normalized=False) for name in missing]
    return tokenizer.extended(tokens, kimi_template())


def read_tiktoken(path: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Build a pipeline of a tiktoken.model's ranked tokens and then Kimi's 256 special slots."""
    ranks = _read_ranks(path)
    # tiktoken joins the neighbours that make the token of lowest rank, however that token splits.
    merges = [
        (token[:middle], token[middle:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for middle in range(1, len(token))
        if token[:middle] in ranks and token[middle:] in ranks
    ]
    pipeline = byte_level(models.BPE(ranks, merges, ignore_merges=True), SPLIT_PATTERN)

    unfit = UserError(
        f"{path} does not fit the special tokens of the tokenizer_config.json beside it. "
        "Take both files from the same model."
    )
    try:
        listed = settings.get("added_tokens_decoder") or {}
        names = {int(index): token["content"].encode().decode() for index, token in listed.items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise unfit from None
    names = names or {len(ranks) + slot: name for slot, name in _SLOT_NAMES.items()}
    if max(names) > len(ranks) + _SPECIAL_SLOTS**2:
        raise unfit
    slots = range(len(ranks), max(len(ranks) + _SPECIAL_SLOTS, max(names) + 1))
    spellings = [names.get(index, f"<|reserved_token_{index}|>") for index in slots]
    pipeline.add_special_tokens([AddedToken(name, normalized=False) for name in spellings])
    if any(pipeline.token_to_id(name) != index for index, name in names.items()):
        raise unfit
    return pipeline


def _read_ranks(path: Path) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            raw = base64.b64decode(token, validate=True)
            ranks["".join(BYTE_ALPHABET[byte] for byte in raw)] = int(rank)
        except ValueError:
            raise UserError(
                f"{path}, line {number}: not a base64 token and its rank, as in a tiktoken.model. "
                "For any other tokenizer, give its tokenizer.json."
            ) from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(BYTE_ALPHABET):
        raise UserError(f"{path} lacks some ranks or single bytes. Download it again.")
    return ranks
