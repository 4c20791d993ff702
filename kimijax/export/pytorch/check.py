"""Compare an exported folder with what JAX computed. This script does not import kimijax.

Usage: check.py FOLDER EXPECTED.npz RESULT.json
"""

import contextlib
import itertools
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

try:
    import torch
    import transformers
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(3)

MEDIA = {
    "pixel_values": "image",
    "image_grid_thw": "image_grids",
    "pixel_values_videos": "video",
    "video_grid_thw": "video_grids",
}


class Routing:
    """A watcher of routers, which makes them follow JAX where a near tie fell the other way.

    Otherwise one harmless flip would change the logits of every later position.
    """

    def __init__(self) -> None:
        self.compared = self.near_ties = self.wrong = 0
        self.part: Any = np.s_[:2]  # which of JAX's tokens the model is given

    def watch(self, router: torch.nn.Module, choices: np.ndarray, near_tie: np.ndarray) -> None:
        def compare(module: Any, inputs: Any, output: Any) -> Any:
            """A model may have padded the sequences."""
            logits, weights, chosen = output
            rows, count = near_tie[self.part].shape
            wanted = chosen.unflatten(0, (rows, -1)).clone()
            excused = torch.zeros(wanted.shape[:2], dtype=torch.bool)
            wanted[:, :count] = torch.from_numpy(choices[self.part])
            excused[:, :count] = torch.from_numpy(near_tie[self.part])
            wanted, excused = wanted.flatten(0, 1), excused.flatten()
            differs = (chosen.sort().values != wanted.sort().values).any(-1)
            self.compared += rows * count
            self.near_ties += int((differs & excused).sum())
            self.wrong += int((differs & ~excused).sum())
            scores = logits.sigmoid().gather(1, wanted)
            followed = scores * weights.sum(-1, keepdim=True) / scores.sum(-1, keepdim=True)
            follow = (differs & excused)[:, None]
            return logits, followed.where(follow, weights), wanted.where(follow, chosen)

        router.register_forward_hook(compare)


def unpacking_in_float32(folder: str) -> contextlib.AbstractContextManager:
    """Keep transformers' classes from rounding INT4 experts to the dtype of their scales."""
    if "quantization_config" not in json.loads(Path(folder, "config.json").read_text()):
        return contextlib.nullcontext()
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor

    def widened(parts: dict, scheme: Any, decompress: Any = Compressor.decompress) -> dict:
        return decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)

    return mock.patch.object(Compressor, "decompress", widened)


def check(folder: str, expected_file: str) -> dict[str, Any]:
    expected = np.load(expected_file)
    has_vision = "image" in expected
    auto = (
        transformers.AutoModelForImageTextToText
        if has_vision
        else transformers.AutoModelForCausalLM
    )
    # The only code in the folder is the model's, which kimijax has just put there.
    with unpacking_in_float32(folder):
        loaded: Any = auto.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=True, output_loading_info=True
        )
    (model, loading), routing = loaded, Routing()
    media = {ours: torch.from_numpy(expected[key]) for ours, key in MEDIA.items() if has_vision}
    if has_vision:  # Random tokens could be the true placeholders.
        model.config.image_token_id, model.config.video_token_id = -1, -2
    for number, layer in enumerate(getattr(model.model, "language_model", model.model).layers):
        if f"choices.{number}" in expected:
            routing.watch(layer.mlp.gate, expected[f"choices.{number}"], expected[f"ties.{number}"])
    tokens = torch.from_numpy(expected["tokens"]).long()
    with torch.set_grad_enabled("targets" in expected):
        logits = model(tokens, **media).logits
    unloaded = (*loading["missing_keys"], *loading["unexpected_keys"], *loading["mismatched_keys"])
    found = {
        "logit_error": float(np.abs(logits.detach().numpy() - expected["logits"]).max()),
        "routings": routing.compared,
        "near_ties": routing.near_ties,
        "wrong_routings": routing.wrong,
        "unloaded": sorted(map(str, unloaded)),
        "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }
    if "targets" in expected:
        found |= compare_gradients(model, logits, expected)
    if model.config.model_type.startswith("kimijax"):
        decoded = from_a_cache(model, tokens, media, routing)
        found["decoding_error"] = float(np.abs(decoded - expected["logits"]).max())
    if "packed" in expected:
        found |= other_shapes(model, tokens, media, routing, expected)
    return found


@torch.no_grad()
def other_shapes(
    model: Any, tokens: torch.Tensor, media: dict, routing: Routing, expected: Any
) -> dict[str, float]:
    """Compare packed documents, and sequences that are too short for much code's slices."""
    routing.part = np.s_[2:]
    packed = model(tokens, position_ids=torch.from_numpy(expected["positions"]), **media).logits
    errors = [0.0]
    for length in () if media else (1, 2, 5):
        routing.part = np.s_[:1, :length]
        short = model(tokens[routing.part]).logits.numpy()
        errors.append(np.abs(short - expected["logits"][routing.part]).max())
    return {
        "packed_error": float(np.abs(packed.numpy() - expected["packed"]).max()),
        "short_error": float(np.max(errors)),
    }


def compare_gradients(model: Any, logits: torch.Tensor, expected: Any) -> dict[str, Any]:
    """A gradient that should be zero is allowed the rounding noise of the others."""
    targets = torch.from_numpy(expected["targets"]).long()
    torch.nn.functional.cross_entropy(logits.mT, targets).backward()
    weights = {n: w for n, w in model.named_parameters() if f"gradient.{n}" in expected}
    wanted = {name: expected[f"gradient.{name}"] for name in weights}
    noise, errors = 1e-3 * max(np.abs(each).max() for each in wanted.values()), {}
    for name, weight in weights.items():
        found = (
            0 if weight.grad is None else weight.grad.flatten().numpy()[expected[f"places.{name}"]]
        )
        error = np.abs(found - wanted[name]).max() / max(np.abs(wanted[name]).max(), noise, 1e-30)
        errors[name] = float(np.nan_to_num(error, nan=np.inf))
    worst = max(errors, key=errors.__getitem__)
    return {"gradient_error": errors[worst], "worst_gradient": worst}


@torch.no_grad()
def from_a_cache(model: Any, tokens: torch.Tensor, media: dict, routing: Routing) -> np.ndarray:
    """Return the logits, from two pieces of a prompt and then from single tokens."""
    cache, pieces, length = transformers.DynamicCache(), [], tokens.shape[1]
    for start, stop in itertools.pairwise([0, length - 24, *range(length - 3, length + 1)]):
        # A model that cannot decode takes all tokens so far again.
        routing.part = np.s_[:2, start if model.model.has_states else 0 : stop]
        pieces.append(model(tokens[:, start:stop], cache=cache, **({} if start else media)).logits)
    return torch.cat(pieces, 1).numpy()


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(check(sys.argv[1], sys.argv[2])))
