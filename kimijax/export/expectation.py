"""What JAX computes on random inputs, for PyTorch to be compared with."""

import jax
import numpy as np
from flax import nnx
from jaxtyping import Bool, Float, Int

from kimijax import params
from kimijax.config.ffn import MixtureConfig
from kimijax.config.vision import PatchConfig
from kimijax.export.hf.families import family_for
from kimijax.layers.loss import token_losses
from kimijax.models import LanguageModel
from kimijax.models.stack import places
from kimijax.patches import Item, Patches, pack

NEAR_TIE = 1e-4
"""Router scores closer than this may be ranked either way."""
_TOKENS = (2, 83)  # longer than a chunk of KDA, and no multiple of one
_SAMPLE = 4096  # entries of each gradient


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
