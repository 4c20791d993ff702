"""`kimijax eval`: score any checkpoint on any text."""

import dataclasses
from typing import Annotated

import typer

from kimijax.cli import processes
from kimijax.cli.common import JsonOption, TrustOption, emit
from kimijax.cli.convert import ModelArgument
from kimijax.errors import UserError

TextOption = Annotated[
    list[str] | None,
    typer.Option(
        "--data",
        metavar="PATH",
        help="Text, JSON Lines or Parquet files, folders or globs, all of which is scored. "
        "Repeatable. By default, a run's own held-out text or task.",
    ),
]
FieldOption = Annotated[
    str, typer.Option("--text-field", metavar="NAME", help="The key or column with the text.")
]
LengthOption = Annotated[
    int | None,
    typer.Option("--seq-len", min=1, metavar="N", help="The window. By default, as in training."),
]
MeshOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="mesh.AXIS=N", help="Split the model over devices. Repeatable."),
]


def evaluate(
    path: ModelArgument,
    data: TextOption = None,
    text_field: FieldOption = "text",
    seq_len: LengthOption = None,
    trust_plugins: TrustOption = False,
    settings: MeshOption = None,
    coordinator: processes.CoordinatorOption = None,
    process_count: processes.ProcessesOption = None,
    process_id: processes.ProcessIdOption = None,
    distributed: processes.DistributedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Score a checkpoint on text: loss, perplexity and bits per byte. On a task, accuracy."""
    from kimijax import hosts
    from kimijax.config import merge, parse_overrides, validate
    from kimijax.data import Source
    from kimijax.export import score_model
    from kimijax.sharding import MeshConfig
    from kimijax.train.process import use_compile_cache

    use_compile_cache()
    sources = [
        validate(Source, {"path": p, "text_field": text_field}, "--data") for p in data or []
    ]
    changes = merge({}, parse_overrides(settings or []))
    sizes = validate(MeshConfig, changes.pop("mesh", {}), "--set mesh")
    if changes:
        raise UserError(f"--set {min(changes)}: eval takes only the mesh, as in mesh.fsdp=4.")
    with processes.joined(coordinator, process_count, process_id, distributed):
        mesh = sizes.build() if settings or hosts.count() > 1 else None
        score = score_model(path, sources, seq_len=seq_len, trust_plugins=trust_plugins, mesh=mesh)
    summary = (
        f"loss {score.loss:.4f}, perplexity {score.perplexity:.4g}, "
        f"{score.bits_per_byte:.4f} bits per byte "
        f"({score.tokens:,} tokens, {score.bytes:,} bytes, windows of {score.seq_len})"
    )
    if score.accuracy is not None:
        summary = (
            f"accuracy {score.accuracy:.1%}, loss {score.loss:.4f} "
            f"({score.tokens:,} answers, rows of {score.seq_len})"
        )
    if hosts.is_first():
        emit(dataclasses.asdict(score), summary, as_json)
