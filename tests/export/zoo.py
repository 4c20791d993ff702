"""Small models with every tensor randomised, and run folders that hold them."""

import json

import jax
import numpy as np

from kimijax import checkpoint, params
from kimijax.config.base import merge, validate
from kimijax.data import load_tokenizer
from kimijax.models import LanguageModel, ModelConfig
from kimijax.train import RunConfig, RunFolder, RunRecord

BASE = {
    "vocab_size": 263,
    "width": 24,
    "layers": 2,
    "pattern": ["mla"],
    "mixers": {
        "kda": {"heads": 2, "head_dim": 8},
        "mla": {"heads": 2, "kv_rank": 12, "content_dim": 6, "shared_dim": 8, "value_dim": 10},
        "gqa": {"heads": 4, "head_dim": 8},
    },
    "mlp": {"hidden": 20},
    "moe": {"kind": "moe", "experts": 6, "top_k": 2, "hidden": 12, "scale": 1.7},
    "norm_eps": 1e-2,  # large, so that a norm with the wrong epsilon shows
    "remat": "none",
}
YARN = {"kind": "yarn", "theta": 50.0, "factor": 40, "original_length": 64, "beta_fast": 4}
LLAMA3 = {"kind": "llama3", "theta": 50.0, "factor": 8, "original_length": 64}
GROUPS = {"moe.groups": 3, "moe.top_groups": 2, "moe.top_k": 3}
HYBRID = {"pattern": ["kda", "mla"], "mixers.mla.rope": None}
SITU = {"gate_cap": 0.7, "up_cap": 1.5}  # low, so that they show
DENSE_GQA = {"pattern": ["gqa"], "moe": None}

# Each case is named for the class that it must be exported to.
CASES = {
    "deepseek_v3-plain": {"layers": 3, "moe.shared": 2, "moe.hidden": 16},
    "deepseek_v3-rank-groups-yarn-tied": {
        "mixers.mla.q_rank": 10,
        "mixers.mla.rope": YARN,
        "tie_embeddings": True,
        "dense_layers": 0,
        **GROUPS,
    },
    "deepseek_v3-halves-unnormalized": {"mixers.mla.interleaved": False, "moe.normalize": False},
    "kimi_linear-plain": HYBRID,
    "kimi_linear-rank-groups-unshared": {
        **HYBRID,
        **GROUPS,
        "mixers.mla.q_rank": 10,
        "mixers.kda.conv_size": 2,
        "moe.shared": 0,
    },
    "llama-plain": DENSE_GQA,
    "llama-grouped-yarn-tied": {
        **DENSE_GQA,
        "mixers.gqa.group_size": 2,
        "mixers.gqa.rope": YARN | {"mscale": 0.7, "mscale_all_dim": 0},
        "tie_embeddings": True,
    },
    "kimijax-everything": {
        "layers": 3,
        "pattern": ["kda", "mla", "gqa"],
        "mixers.mla.q_rank": 10,
        "mixers.mla.rope": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        "mixers.gqa.group_size": 2,
        "mixers.mla.interleaved": False,
        "moe.normalize": False,
        "mixers.gqa.rope": LLAMA3,
        "residual": {"kind": "block_attnres", "block_size": 4},
        "tie_embeddings": True,
        **GROUPS,
    },
    "kimijax-k3": {
        **HYBRID,
        "mixers.kda": {"kind": "kda_k3", "g_min": -3},
        "mixers.mla": {"kind": "gated_mla", "q_rank": 10, "rope": None},
        "mlp": {"kind": "situ_mlp", **SITU},
        "moe": {"kind": "stable_latent_moe", "latent": 14, "shared": 2, **SITU},
        "residual": {"kind": "block_attnres", "block_size": 2},
    },
}


def model_config(changes=()):
    return validate(ModelConfig, merge(BASE, dict(changes)))


def random_weights(config, seed=0):
    rng = np.random.default_rng(seed)

    def draw(path, shape):
        noise = rng.standard_normal(shape, np.float32)
        if path.endswith("norm"):
            return 1 + 0.3 * noise
        if path.endswith(("ffn.bias", "query")):
            return 0.2 * noise
        if path.endswith("dt_bias"):
            return 3 * noise - 3  # from channels that hardly decay to ones that forget at once
        if path.endswith(("a_log", "conv")):
            return noise
        return noise / np.float32(shape[-1 if path == "embedding" else -2] ** 0.5)

    blanks = params.arrays(LanguageModel(config))
    return {path: draw(path, blank.shape) for path, blank in blanks.items()}


def save_run(path, config, weights=None, *, tokenizer="bytes", mesh=None, **settings):
    """Write a run folder as the trainer does, and return its model."""
    model = LanguageModel.outline(config, mesh)
    values = random_weights(config) if weights is None else weights
    placed = {k: jax.device_put(values[k], x.sharding) for k, x in params.arrays(model).items()}
    folder = RunFolder(path)
    run = validate(RunConfig, {"model": config.to_raw(), "train": {"seq_len": 96}, **settings})
    folder.write_setup(run, load_tokenizer(tokenizer) if tokenizer else None)
    folder.write_record(RunRecord("finished", 0, 0, 0.0, step=1, steps=1))
    writer = checkpoint.Writer(folder.checkpoints)
    writer.save(1, {"seconds": 0.0}, weights=placed)
    writer.close()
    return params.with_arrays(model, placed)


def assert_same_weights(model, weights):
    found = params.arrays(model)
    assert found.keys() == weights.keys()
    for path, weight in weights.items():
        assert found[path].dtype == np.float32
        np.testing.assert_array_equal(found[path], weight, err_msg=path)


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, changes):
    path.write_text(json.dumps(merge(read_json(path), changes)))


def raw_tensors(folder):
    """Each tensor's dtype, shape and bytes, as the safetensors library reads them."""
    import safetensors

    files = sorted(folder.glob("*.safetensors"))
    return dict(item for file in files for item in safetensors.deserialize(file.read_bytes()))
