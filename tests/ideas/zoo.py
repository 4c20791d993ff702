"""The ideas of configs/ideas, each switched on in a very small model of three layers."""

from pathlib import Path

import jax
import numpy as np

from kimijax import params
from kimijax.config.base import merge, validate
from kimijax.config.plugins import load_plugins
from kimijax.models import LanguageModel
from kimijax.train import RunConfig

FOLDER = Path(__file__).parents[2] / "configs/ideas"
HEADS = {"heads": 4, "head_dim": 4}
BASELINE = {
    "model": {
        "vocab_size": 260,
        "width": 16,
        "layers": 3,
        "pattern": ["gqa"],
        "mixers": {"gqa": HEADS},
        "mlp": {"hidden": 24},
        "init_std": 0.2,
    },
    "optimizer": {"kind": "muon_clip", "lr": 0.01, "schedule": {"warmup_steps": 1}},
    "train": {"batch_size": 4, "seq_len": 24},
}


def _mixer(kind, **settings):
    return {"model.pattern": [kind], f"model.mixers.{kind}": settings}


OVERRIDES = {
    "value_residual": _mixer("value_residual", **HEADS),
    "value_embeddings": _mixer("value_embeddings", **HEADS),
    "multi_token_prediction": {
        "model.loss": {"kind": "multi_token_prediction", "hidden": 24, **HEADS}
    },
    "hyper_connections": {"model.residual": "hyper_connections"},
    "differential_attention": _mixer("differential_attention", **HEADS),
    "sliding_window": _mixer("sliding_window", window=5, **HEADS),
    "gla": _mixer("gla", heads=2, key_dim=4, value_dim=8),
    "softmax_moe": {"model.moe": {"kind": "softmax_moe", "experts": 4, "hidden": 12}},
    "dynamic_tanh": {"model.norm": "dynamic_tanh", "model.embedding": "scaled_embedding"},
    "normuon": {"optimizer.kind": "normuon_clip"},
}
PLUGINS = {name: str(FOLDER / f"{name}.py") for name in OVERRIDES}


def settings(name):
    """Return the whole config file of an idea's run, or for None the baseline's."""
    return merge(BASELINE, {"plugins": [PLUGINS[name]], **OVERRIDES[name]} if name else {})


def run_config(name, changes=None):
    raw = merge(settings(name), changes or {})
    load_plugins(raw.get("plugins", ()))
    return validate(RunConfig, raw)


def model_config(name, **changes):
    return run_config(name, {"model": changes}).model


def model(name, mesh=None, **changes):
    """Return a model with noise on every weight, since zeros and ones would hide faults."""
    fresh = LanguageModel.create(model_config(name, **changes), mesh=mesh)
    rng = np.random.default_rng(0)

    def noisy(x):
        return jax.device_put(np.asarray(x) + 0.1 * rng.standard_normal(x.shape, "f"), x.sharding)

    return params.with_arrays(fresh, jax.tree.map(noisy, params.arrays(fresh)))
