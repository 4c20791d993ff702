"""`kimijax serve`: any checkpoint behind OpenAI's API."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kimijax.cli.common import JsonOption, MeshOption, TrustOption, emit, mesh_from
from kimijax.cli.convert import ModelArgument
from kimijax.storage.files import local_path


def serve(
    path: ModelArgument,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")
    ] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in, with a key.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="KIMIJAX_API_KEY", help="What clients must send."),
    ] = None,
    max_length: Annotated[
        int | None,
        typer.Option(min=2, metavar="N", help="The limit for prompt and reply together."),
    ] = None,
    slots: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests at a time; the rest wait.")
    ] = 16,
    max_bytes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The largest request.")
    ] = None,
    thinking: Annotated[bool, typer.Option(help="For requests that do not say.")] = True,
    record: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            parser=lambda folder: local_path(folder, "recorded episodes"),
            help="Keep the episodes that clients play under /episodes/NAME/v1.",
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
