"""Downloads from the Hugging Face Hub, for models, tokenizers and data sets."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kimijax.errors import UserError


def download(
    repository: str, patterns: Sequence[str] | None, advice: str = "", **options: Any
) -> Path:
    """Fetch the matching files into the Hub's cache. The folder is named after its commit."""
    import huggingface_hub

    wanted = None if patterns is None else list(patterns)
    with explain_errors(repository, advice):
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=wanted, **options))


@contextlib.contextmanager
def explain_errors(repository: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{repository} cannot be downloaded from the Hub ({cause}). Check the name and the "
            f"network. For a gated repository, run `hf auth login`. {advice}".rstrip()
        ) from error
