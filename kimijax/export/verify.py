"""Verifying that an export computes the same function, by running PyTorch in another process."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import itertools
import json
import logging
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float

from kimijax import params
from kimijax.decode.consistency import decoding_fault
from kimijax.errors import UserError
from kimijax.export.expectation import expectation
from kimijax.export.hf.config import Verification
from kimijax.export.hf.families import family_for
from kimijax.export.hf.weight_map import Precision, Tensor, formats_of, weight_shapes, without_loss
from kimijax.export.load import SavedModel
from kimijax.export.slices import assemble
from kimijax.models import LanguageModel, ModelConfig
from kimijax.runtime.process import free_memory
from kimijax.storage.text import read_json

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4
"""This bounds each logit's error. Like rounding, it grows with the largest logit above 1."""
GRADIENT_TOLERANCE = 1e-3
"""This bounds the error in each weight's gradient, as a share of that gradient's largest entry."""

_SCRIPT = Path(__file__).parent / "pytorch" / "check.py"
_CANNOT_IMPORT, _KILLED = 3, -9  # how the script's process may end
_OLDEST_TRANSFORMERS = (5, 27)
_LOGITS = {
    "logit_error": "logits",
    "short_error": "the logits of short sequences",
    "packed_error": "the logits of packed documents",
    "decoding_error": "logits from a cache",
}
_INSTALL = "To verify, run pip install '.[torch]' in the kimijax checkout and export again"


def verify(saved: SavedModel, folder: Path, precision: Precision) -> Verification:
    """Compare the whole model, or else as many of its first layers as memory holds."""
    if obstacle := _obstacle(saved.config):
        return Verification("not verified", obstacle)
    free, needed = free_memory(), _memory_needed(saved.config)
    if needed <= free:
        return _compare(expectation(as_written(saved, precision)), folder)
    lack = f"all would take {needed / 1e9:.0f} GB of memory, and {free / 1e9:.0f} GB are free"
    fitting = list(itertools.takewhile(lambda c: _memory_needed(c) <= free, _truncations(saved)))
    if not fitting:
        return Verification("not verified", lack)
    result = _verify_truncated(saved, fitting[-1], folder, precision)
    if result.status != "verified":
        return result
    reason = f"the first {fitting[-1].layers} of {saved.config.layers} layers, as {lack}"
    return dataclasses.replace(result, status="partly verified", reason=reason)


def fault_in_decoding(saved: SavedModel) -> str | None:
    """Say why a plugin's decoding must not be exported. This needs no PyTorch, but the weights."""
    if saved.config.plugin_layers() and _memory_needed(saved.config) <= free_memory():
        with contextlib.suppress(UserError):  # Translation finds that there is no cache at all.
            return decoding_fault(saved.model())
    return None


def _memory_needed(config: ModelConfig) -> int:
    """Estimate the bytes: each side may hold its weights twice, and JAX may not free them all."""
    copies = 5 if config.plugin_layers() else 3  # with gradients
    return copies * 4 * sum(map(math.prod, weight_shapes(config).values())) + 2**30


def _truncations(saved: SavedModel) -> Iterator[ModelConfig]:
    """Yield the model truncated after ever more layers, where its PyTorch class supports that."""
    whole, family = without_loss(saved.config), family_for(saved.config)
    # The weights of a plugin's residual connection may have any shape for fewer layers.
    for layers in range(1, whole.layers if whole.residual.is_built_in else 0):
        with contextlib.suppress(UserError):
            short = whole.override({"layers": layers, "last_mixer": None, "dtype": "float32"})
            if family.supports(short):
                yield short


def _verify_truncated(
    saved: SavedModel, short: ModelConfig, folder: Path, precision: Precision
) -> Verification:
    """Have PyTorch read the export's own files, under a config.json with fewer layers."""
    family = family_for(saved.config)
    whole = {tensor.name: tensor for tensor in family.tensors(saved.config)}

    def read(tensor: Tensor, rows: slice) -> np.ndarray:
        return saved.read(whole[tensor.name], rows).astype(_rounded_to(tensor, precision))

    expected = expectation(assemble(LanguageModel.outline(short), family.tensors(short), read))
    with tempfile.TemporaryDirectory() as view:
        for file in folder.iterdir():
            if file.name != "config.json":
                Path(view, file.name).symlink_to(file.resolve())
        settings = read_json(folder / "config.json") | family.write(short)
        Path(view, "config.json").write_text(json.dumps(settings))
        return _compare(expected, Path(view), left_out=range(short.layers, saved.config.layers))


def _compare(
    expected: dict[str, np.ndarray], folder: Path, left_out: range = range(0)
) -> Verification:
    logger.info("Verifying in PyTorch")
    with tempfile.TemporaryDirectory() as scratch:
        given, result = Path(scratch, "expected.npz"), Path(scratch, "result.json")
        np.savez(given, allow_pickle=False, **expected)
        process = subprocess.run(
            [sys.executable, "-P", _SCRIPT, folder, given, result],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": scratch},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode == 0:
            found = json.loads(result.read_text())
            layers = ("model.layers", "model.language_model.layers")
            unused = tuple(f"{prefix}.{number}." for prefix in layers for number in left_out)
            found["unloaded"] = [name for name in found["unloaded"] if not name.startswith(unused)]
            return judge(found, expected["logits"])
    last_line = process.stderr.strip().rpartition("\n")[2]
    if process.returncode == _CANNOT_IMPORT:
        return Verification("not verified", f"PyTorch does not import ({last_line}). {_INSTALL}")
    if process.returncode == _KILLED:
        return Verification("not verified", "PyTorch was killed, probably for lack of memory")
    return Verification("failed", f"PyTorch could not run the folder: {last_line}")


def judge(result: dict, logits: Float[np.ndarray, "B T vocab"]) -> Verification:
    """Decide whether what the script found is within the tolerances."""
    tolerance = TOLERANCE * max(1.0, float(np.abs(logits).max()))
    problems = []
    if result["unloaded"]:
        problems.append(f"tensors are missing or unused, such as {result['unloaded'][0]}")
    if result["wrong_routings"]:
        problems.append(f"{result['wrong_routings']} expert choices differ")
    for key, what in _LOGITS.items():
        if key in result and not result[key] <= tolerance < math.inf:
            problems.append(f"{what} differ by {result[key]:.1e} (limit {tolerance:.1e})")
    if not (error := result.get("gradient_error", 0)) <= GRADIENT_TOLERANCE:
        problems.append(
            f"the gradient of {result['worst_gradient']} differs by {error:.1e} of its size "
            f"(limit {GRADIENT_TOLERANCE:.0e})"
        )
    return Verification(
        "failed" if problems else "verified",
        reason="; ".join(problems) or None,
        tolerance=tolerance,
        positions=math.prod(logits.shape[:2]),
        **{name: result[name] for name in ("logit_error", "routings", "near_ties", "versions")},
        decoding_error=result.get("decoding_error"),
        gradient_error=result.get("gradient_error"),
    )


def _rounded_to(tensor: Tensor, precision: Precision) -> np.dtype:
    """Return the dtype to round to. The model itself quantizes experts, as it did in training."""
    return tensor.dtype("float32" if tensor.format else precision)


def as_written(saved: SavedModel, precision: Precision) -> LanguageModel:
    """Return the source, rounded as the export was. Reading that back would repeat its mistakes."""
    config = saved.config.override({"dtype": "float32"})
    dtypes = {t.path: _rounded_to(t, precision) for t in family_for(config).tensors(config)}
    weights = params.arrays(saved.model())
    for path, weight in weights.items():
        if dtypes.get(path, np.float32) != np.float32:
            rounded = np.asarray(weight).astype(dtypes[path]).astype(np.float32)
            weights[path] = jax.device_put(rounded, weight.sharding)
    return params.with_arrays(LanguageModel.outline(config), weights)


def _obstacle(config: ModelConfig) -> str | None:
    """Return why verification cannot run here, or None if it can."""
    try:
        has_torch = importlib.util.find_spec("torch") is not None
        version = importlib.metadata.version("transformers")
    except ImportError:
        has_torch = False
    if not has_torch:
        return f"PyTorch or transformers is not installed. {_INSTALL}"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRANSFORMERS:
        return f"transformers {version} is too old. {_INSTALL}"
    if formats_of(config) and importlib.util.find_spec("compressed_tensors") is None:
        return f"compressed-tensors is not installed. {_INSTALL}"
    return None
