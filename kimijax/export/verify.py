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
from flax import nnx
from jaxtyping import Bool, Float, Int

from kimijax import params
from kimijax.config.ffn import MixtureConfig
from kimijax.config.vision import PatchConfig
from kimijax.decode.consistency import decoding_fault
from kimijax.errors import UserError
from kimijax.export.hf.config import Verification
from kimijax.export.hf.families import family_for
from kimijax.export.hf.weight_map import Precision, Tensor, formats_of, weight_shapes, without_loss
from kimijax.export.load import SavedModel
from kimijax.export.slices import assemble
from kimijax.layers.loss import token_losses
from kimijax.models import LanguageModel, ModelConfig
from kimijax.models.stack import places
from kimijax.patches import Item, Patches, pack
from kimijax.runtime.process import free_memory
from kimijax.storage.text import read_json

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4
"""This bounds each logit's error. Like rounding, it grows with the largest logit above 1."""
GRADIENT_TOLERANCE = 1e-3
"""This bounds the error in each weight's gradient, as a share of that gradient's largest entry."""
NEAR_TIE = 1e-4
"""Router scores closer than this may be ranked either way."""

_SCRIPT = Path(__file__).parent / "pytorch" / "check.py"
_CANNOT_IMPORT, _KILLED = 3, -9  # how the script's process may end
_OLDEST_TRANSFORMERS = (5, 27)
_TOKENS = (2, 83)  # longer than a chunk of KDA, and no multiple of one
_LOGITS = {
    "logit_error": "logits",
    "short_error": "the logits of short sequences",
    "packed_error": "the logits of packed documents",
    "decoding_error": "logits from a cache",
}
_SAMPLE = 4096  # entries of each gradient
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
        **{name: result.get(name) for name in ("decoding_error", "gradient_error")},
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


def expectation(model: LanguageModel) -> dict[str, np.ndarray]:
    """Return random tokens, their logits, and each mixture's choices and near ties.

    A model with plugins also takes the tokens as packed documents, and gives its gradients.
    """
    config = model.config
    tokens = np.random.default_rng(0).integers(config.vocabulary, size=_TOKENS, dtype=np.int32)
    media, expected = _random_media(config.vision, tokens) if config.vision else (None, {})
    is_translated = bool(config.plugin_layers())
    documents = np.arange(tokens.shape[1], dtype=np.int32) // np.int32([[29], [50]])
    with jax.default_matmul_precision("highest"):
        passes = [0 * documents, documents] if is_translated else [None]
        outputs = [model(tokens, segment_ids, media=media) for segment_ids in passes]
        expected = {"tokens": tokens, "logits": np.asarray(outputs[0].logits)} | expected
        if is_translated:
            positions = np.asarray(
                [np.arange(len(row)) - row.searchsorted(row) for row in documents]
            )
            expected |= {"positions": positions, "packed": np.asarray(outputs[1].logits)}
    for number, (spec, place) in enumerate(zip(config.layer_specs(), places(config), strict=True)):
        if isinstance(spec.ffn, MixtureConfig) and spec.ffn.is_built_in:
            keys = (f"{place.path}.ffn.expert_{name}" for name in ("choices", "scores"))
            choices, scores = (
                np.concatenate([np.asarray(o.stats[key].value)[place.repeat] for o in outputs])
                for key in keys
            )
            expected[f"choices.{number}"] = choices
            expected[f"ties.{number}"] = near_ties(scores, spec.ffn)
    return expected | (gradients(model, tokens, media) if is_translated else {})


def gradients(
    model: LanguageModel, tokens: Int[np.ndarray, "B T"], media: Patches | None
) -> dict[str, np.ndarray]:
    """Return evenly spaced entries of each tensor's gradient, for a loss on the same tokens."""
    targets = np.roll(tokens, -1, 1)

    def loss(weights: dict[str, jax.Array], model: LanguageModel) -> jax.Array:
        with model.mesh_context():
            output = params.with_arrays(model, weights)(tokens, media=media)
            return token_losses(output, targets).mean()

    with jax.default_matmul_precision("highest"):
        found = jax.device_get(jax.jit(jax.grad(loss))(params.arrays(model, nnx.Param), model))
    samples = {"targets": targets}
    for tensor in family_for(model.config).tensors(model.config):
        if tensor.path in found and not tensor.format:
            whole = tensor.oriented(np.asarray(found[tensor.path][tensor.index])).ravel()
            # The largest entry sets the scale, and is all but alone in a table's gradient.
            places = np.append(
                np.arange(0, whole.size, whole.size // _SAMPLE | 1), abs(whole).argmax()
            )
            samples |= {f"places.{tensor.name}": places, f"gradient.{tensor.name}": whole[places]}
    return samples


def _random_media(
    config: PatchConfig, tokens: Int[np.ndarray, "2 T"]
) -> tuple[Patches, dict[str, np.ndarray]]:
    """Put images in the first sequence and clips in the second, for JAX and for PyTorch."""
    rng, sequences, inputs = np.random.default_rng(0), [], {"tokens": tokens.copy()}
    clips = [(config.frames, 2, 4), (max(config.frames - 1, 1), 4, 2), (1, 2, 2)]
    for index, kind, grids in (0, "image", [(1, 4, 6), (1, 6, 2)]), (1, "video", clips):
        items = [Item(rng.integers(256, size=(*g, config.patch_values), dtype="u1")) for g in grids]
        sequences.append(list(zip(range(1, tokens.shape[1], 16), items, strict=False)))
        for place, item in sequences[-1]:
            inputs["tokens"][index, place : place + item.tokens] = -1 - index
        shape = -1, 3, config.patch_size, config.patch_size
        pixels = np.concatenate([item.pixels.reshape(shape) for item in items])
        inputs |= {kind: pixels / np.float32(127.5) - 1, f"{kind}_grids": np.array(grids)}
    return pack(sequences, config), inputs


def near_ties(scores: Float[np.ndarray, "... E"], moe: MixtureConfig) -> Bool[np.ndarray, " ..."]:
    """Mark the tokens whose last chosen group or expert barely beat the next."""

    def is_close(values: np.ndarray, chosen: int) -> np.ndarray:
        ranked = -np.sort(-values)
        return (ranked[..., chosen - 1, None] - ranked[..., chosen:] < NEAR_TIE).any(-1)

    grouped = scores.reshape(*scores.shape[:-1], moe.groups, -1)
    group_scores = np.sort(grouped)[..., -2:].sum(-1)
    best = np.argsort(-group_scores)[..., : moe.top_groups, None]
    offered = np.take_along_axis(grouped, best, -2).reshape(*scores.shape[:-1], -1)
    return is_close(group_scores, moe.top_groups) | is_close(offered, moe.top_k)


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
