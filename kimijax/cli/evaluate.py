"""`kimijax eval`: score any checkpoint on any text."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from kimijax.cli import common
from kimijax.cli.common import JsonOption, MeshOption, TrustOption, Values, emit, flag, option
from kimijax.errors import UserError

if TYPE_CHECKING:
    from kimijax.export.scoring import Evaluation
    from kimijax.runs.long_context import ContextScores

_DATA = (
    "Text, JSON Lines or Parquet files, folders or globs, all of which is scored. "
    "Repeatable. By default, a run's own held-out text or task."
)
_SAMPLES = "Windows for --by-position (64), and prompts per length and depth for --recall (8)."


def evaluate(
    path: common.ModelArgument,
    data: Annotated[Values, option("PATH", _DATA)] = None,
    media: Annotated[
        Values, option("PATH", "Records with images, video or PDFs, to score. Repeatable.")
    ] = None,
    text_field: Annotated[str, option("NAME", "The key or column with the text.")] = "text",
    seq_len: Annotated[
        int | None, option("N", "The window. By default, as in training.", min=1)
    ] = None,
    by_position: Annotated[
        bool, flag("--by-position", "Give the loss at each position up to --seq-len.")
    ] = False,
    recall: Annotated[
        bool, flag("--recall", "Ask for facts hidden in texts of up to --seq-len tokens.")
    ] = False,
    samples: Annotated[int | None, option("N", _SAMPLES, min=1)] = None,
    out: common.OutOption = None,
    trust_plugins: TrustOption = False,
    settings: MeshOption = None,
    coordinator: common.CoordinatorOption = None,
    process_count: common.ProcessesOption = None,
    process_id: common.ProcessIdOption = None,
    discover: common.DistributedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Score a checkpoint: loss and bits per byte, or loss by position and recall."""
    from kimijax.config.base import validate
    from kimijax.data import Source
    from kimijax.export import score_context, score_model
    from kimijax.runtime import distributed
    from kimijax.runtime.process import use_compile_cache

    if (samples or out) and not (by_position or recall):
        raise UserError("--samples and --out are for --by-position and --recall. Add one of them.")
    if media and (by_position or recall):
        raise UserError("--by-position and --recall read only text. Leave out --media.")
    if text_field != "text" and not (data or media):
        raise UserError("--text-field is for the files of --data or --media. Add one of them.")
    use_compile_cache()
    sources, media_sources = (
        [validate(Source, {"path": path, "text_field": text_field}, name) for path in paths or []]
        for name, paths in (("--data", data), ("--media", media))
    )
    sizes = common.mesh_from(settings, "eval")
    with common.joined(coordinator, process_count, process_id, discover):
        mesh = sizes.build() if settings or distributed.process_count() > 1 else None
        shared: dict[str, Any] = {"seq_len": seq_len, "trust_plugins": trust_plugins, "mesh": mesh}
        if by_position or recall:
            shared |= {"by_position": by_position, "recall": recall, "samples": samples}
            measure = functools.partial(score_context, sources=sources, **shared)
            result, summary = _at_long_range(path, measure, out)
        else:
            score = score_model(path, sources, media=media_sources, **shared)
            result, summary = dataclasses.asdict(score), _summary(score)
    if distributed.is_primary():
        emit(result, summary, as_json)


def _summary(score: "Evaluation") -> str:
    if score.accuracy is not None and score.vision_loss is None:
        return (
            f"accuracy {score.accuracy:.1%}, loss {score.loss:.4f} "
            f"({score.tokens:,} answers, sequences of {score.seq_len})"
        )
    text = (
        f"loss {score.loss:.4f}, perplexity {score.perplexity:.4g}, "
        f"{score.bits_per_byte:.4f} bits per byte "
        f"({score.tokens:,} tokens, {score.bytes:,} bytes, windows of {score.seq_len})"
    )
    if score.vision_loss is None:
        return text
    return (
        f"{text}\nwith media: loss {score.vision_loss:.4f}, {score.accuracy or 0:.1%} exactly right"
    )


def _at_long_range(
    path: str, measure: Callable[[str | Path], "ContextScores"], out: Path | None
) -> tuple[dict[str, Any], str]:
    """Score a model, or the runs of a study, and draw the results."""
    from kimijax.report import build
    from kimijax.results.study import score_study
    from kimijax.runtime import distributed

    folder = Path(path).expanduser()
    is_study = (folder / "study.json").is_file()
    if place := out or (folder if is_study else None):
        build.check_destination(place, folder)
    if is_study:
        scored = score_study(folder, measure, distributed.on_primary)
        runs = {run: scores.model_dump() for run, scores in scored.items()}
        page = distributed.on_primary(lambda: str(build.build_report(folder, place).path))
        return {"runs": runs, "report": page}, f"Scored {len(runs)} runs. Report: {page}"
    scores = measure(path)
    if out is None:
        return scores.model_dump() | {"report": None}, scores.summary()

    def draw() -> Path:
        if not (out / "run.json").exists():
            return build.write_context_report(folder.resolve().name, scores, out)
        scores.add_to(out)
        return build.write_report(out)

    page = distributed.on_primary(lambda: str(draw()))
    return scores.model_dump() | {"report": page}, f"{scores.summary()}\nReport: {page}"
