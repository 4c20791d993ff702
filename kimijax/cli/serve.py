"""`kimijax serve`: serve any checkpoint through OpenAI's API."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kimijax.cli.common import JsonOption, MeshOption, TrustOption, emit, mesh_from, option
from kimijax.cli.convert import ModelArgument
from kimijax.storage.files import local_path


def serve(
    path: ModelArgument,
    port: Annotated[int, option("N", "0 takes any free port.", min=0, max=65535)] = 8000,
    host: Annotated[str, option("ADDRESS", "0.0.0.0 admits others, with a key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, option("KEY", "The key that clients must send.", envvar="KIMIJAX_API_KEY")
    ] = None,
    max_length: Annotated[
        int | None, option("N", "The limit for prompt and reply together.", min=2)
    ] = None,
    slots: Annotated[int, option("N", "How many requests run at a time.", min=1)] = 16,
    max_bytes: Annotated[int | None, option("N", "The limit on a request's size.", min=1)] = None,
    thinking: Annotated[bool, typer.Option(help="The mode of requests that set none.")] = True,
    record: Annotated[
        Path | None,
        option(
            "DIR",
            "Keep the episodes that clients play under /episodes/NAME/v1.",
            parser=lambda folder: local_path(folder, "recorded episodes"),
        ),
    ] = None,
    settings: MeshOption = None,
    trust_plugins: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Serve a checkpoint through OpenAI's API, until Ctrl-C."""
    from kimijax.export import open_model
    from kimijax.runtime import process
    from kimijax.serve import server

    process.reuse_cpu_memory()
    process.use_compile_cache()
    sizes, saved = mesh_from(settings, "serve"), open_model(path, trust_plugins=trust_plugins)

    def ready(url: str) -> None:
        emit({"model": saved.name, "url": url}, f"Serving {saved.name} at {url}", as_json)
        sys.stdout.flush()

    server.serve(
        saved,
        ready,
        host=host,
        port=port,
        key=api_key,
        max_length=max_length,
        slots=slots,
        max_bytes=max_bytes,
        thinking=thinking,
        record=record,
        mesh=sizes.build() if settings else None,
    )
