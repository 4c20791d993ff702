"""`kimijax export` and `kimijax import`: to and from PyTorch."""

import dataclasses
import enum
import shlex
from pathlib import Path
from typing import Annotated

import typer

from kimijax.cli.common import (
    JsonOption,
    OutOption,
    RunOutOption,
    TrustOption,
    emit,
    leave_accelerators_alone,
)


class Dtype(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


ModelArgument = Annotated[
    str, typer.Argument(metavar="PATH", help="A run folder, a Hugging Face folder or a Hub name.")
]
DtypeOption = Annotated[
    Dtype | None,
    typer.Option("--dtype", help="Of the weights written. By default, one that loses nothing."),
]


def export(
    path: ModelArgument,
    out: OutOption = None,
    dtype: DtypeOption = None,
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="Skip the comparison with PyTorch.")
    ] = False,
    trust_plugins: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a folder for PyTorch and verify it. It goes into exports/NAME by default."""
    leave_accelerators_alone()
    from kimijax.export import export_model

    result = export_model(
        path,
        out or Path("exports", Path(path).resolve().name),
        dtype=dtype.value if dtype else None,
        verified=not no_verify,
        trust_plugins=trust_plugins,
    )
    trust = ", trust_remote_code=True" if result.remote_code else ""
    summary = (
        f"{result.out}: {result.model_type} in {result.dtype}, {result.verification.summary()}.\n"
        f"Load it with: AutoModelForCausalLM.from_pretrained({str(result.out)!r}{trust})"
    )
    emit(dataclasses.asdict(result), summary, as_json)


def import_(
    path: Annotated[
        str, typer.Argument(metavar="HF_DIR", help="A Hugging Face folder or a Hub name.")
    ],
    out: RunOutOption = None,
    dtype: DtypeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Turn a Hugging Face model into a run folder. It goes into runs/NAME by default."""
    leave_accelerators_alone()
    from kimijax.export import import_model

    out = out or str(Path("runs", Path(path).resolve().name))
    result = import_model(path, out, dtype=dtype.value if dtype else None)
    config = shlex.quote(str(result.out / "config.yaml"))
    summary = (
        f"{result.out}: imported {result.params:,} parameters in {result.dtype}.\n"
        f"Train them further with: kimijax train {config} --data TEXT --out DIR"
    )
    emit(dataclasses.asdict(result), summary, as_json)
