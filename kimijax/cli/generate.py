"""`kimijax generate`: continue a text with any checkpoint."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

from kimijax.cli.common import JsonOption, MeshOption, TrustOption, emit, mesh_from, option
from kimijax.cli.convert import ModelArgument
from kimijax.errors import Limit, UserError
from kimijax.storage.text import read_text

PROMPT_BYTES = Limit("Bytes in a prompt file", 2**23, "Check the path, or shorten it.")


def generate(
    path: ModelArgument,
    prompt: Annotated[str | None, option("TEXT", "Raw text, with no chat template.")] = None,
    prompt_file: Annotated[Path | None, option("FILE", "Read the prompt from a text file.")] = None,
    media: Annotated[
        list[Path] | None, option("FILE", "An image, video or PDF before the prompt. Repeatable.")
    ] = None,
    max_tokens: Annotated[int, option("N", "The most tokens to add.")] = 100,
    temperature: Annotated[float, option("T", "0 is greedy decoding.")] = 1.0,
    top_k: Annotated[int | None, option("K", "Keep the K likeliest tokens.")] = None,
    top_p: Annotated[float, option("P", "Keep the fewest tokens with this probability.")] = 1.0,
    seed: Annotated[int | None, option("N", "Make the sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, option("TEXT", "End before this text. Repeatable.")] = None,
    max_length: Annotated[
        int | None, option("N", "The limit for prompt and continuation together.", min=2)
    ] = None,
    settings: MeshOption = None,
    trust_plugins: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Sample from a checkpoint, and print the continuation as it comes."""
    text = "" if media and prompt is prompt_file is None else _prompt(prompt, prompt_file)
    from kimijax.export import open_model
    from kimijax.export.generation import continue_text
    from kimijax.runtime import process

    process.reuse_cpu_memory()
    process.use_compile_cache()
    sizes, screen = mesh_from(settings, "generate"), sys.stderr if as_json else sys.stdout
    result = continue_text(
        open_model(path, trust_plugins=trust_plugins),
        text,
        lambda piece: print(piece, end="", file=screen, flush=True),
        media=media or (),
        stops=stop or (),
        max_length=max_length,
        mesh=sizes.build() if settings else None,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    emit(dataclasses.asdict(result), "", as_json)


def _prompt(text: str | None, file: Path | None) -> str:
    if file is not None and text is None:
        return read_text(file, PROMPT_BYTES)
    if file is not None or text is None:
        raise UserError("Give the text to continue, with either --prompt or --prompt-file.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("--prompt is not valid UTF-8. Convert it, or use --prompt-file.") from None
    return text
