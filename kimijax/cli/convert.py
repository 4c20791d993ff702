"""`kimijax export` and `kimijax import`, which convert to and from PyTorch."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from kimijax.cli import common
from kimijax.cli.common import JsonOption, ModelArgument, TrustOption, argument, emit, flag

DtypeOption = Annotated[
    Literal["float32", "bfloat16"] | None,
    typer.Option(help="The weights' dtype. By default, one that loses nothing."),
]


def _name(path: str) -> str:
    """Return the default name of an export. RUN/checkpoints/STEP is named RUN-STEP."""
    folder = Path(path).resolve()
    is_step = folder.parent.name == "checkpoints" and folder.name.isdigit()
    return f"{folder.parents[1].name}-{folder.name}" if is_step else folder.name


def export(
    path: ModelArgument,
    out: common.OutOption = None,
    dtype: DtypeOption = None,
    quantize: Annotated[
        Literal["int4", "mxfp4"] | None,
        typer.Option(help="Quantize the routed experts, if training did not."),
    ] = None,
    no_verify: Annotated[bool, flag("--no-verify", "Skip the comparison with PyTorch.")] = False,
    trust_plugins: TrustOption = False,
    pytorch: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="PyTorch methods for a layer that cannot be translated."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a folder for PyTorch and verify it. It goes into exports/NAME by default."""
    common.leave_accelerators_alone()
    from kimijax.export import export_model

    result = export_model(
        path,
        out or Path("exports", _name(path)),
        dtype=dtype,
        quantize=quantize,
        verified=not no_verify,
        trust_plugins=trust_plugins,
        pytorch=pytorch or (),
    )
    trust = ", trust_remote_code=True" if result.remote_code else ""
    experts = f" with {result.quantize} experts" if result.quantize else ""
    summary = (
        f"{result.out}: {result.model_type} in {result.dtype}{experts}, "
        f"{result.verification.summary()}.\n"
        f"Load it with: {result.auto_class}.from_pretrained({str(result.out)!r}{trust})"
    )
    emit(dataclasses.asdict(result), summary, as_json)


def import_(
    path: Annotated[str, argument("HF_DIR", "A Hugging Face folder or a Hub name.")],
    out: common.RunOutOption = None,
    dtype: DtypeOption = None,
    trust_plugins: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Turn a Hugging Face model into a run folder. It goes into runs/NAME by default."""
    common.leave_accelerators_alone()
    from kimijax.export import import_model

    out = out or str(Path("runs", Path(path).resolve().name))
    result = import_model(path, out, dtype=dtype, trust_plugins=trust_plugins)
    config = shlex.quote(str(result.out / "config.yaml"))
    summary = (
        f"{result.out}: imported {result.params:,} parameters in {result.dtype}.\n"
        f"Train them further with: kimijax train {config} --data TEXT --out DIR"
    )
    emit(dataclasses.asdict(result), summary, as_json)
