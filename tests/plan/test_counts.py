"""The configs' formulas against the parameters that the layers really declare."""

import pytest

from kimijax.config.base import validate
from kimijax.config.ffn import FeedForwardConfig
from kimijax.config.mixers import MixerConfig, MLAConfig
from kimijax.config.model import ModelConfig
from kimijax.params import gain
from kimijax.plan.counts import count_parameters
from kimijax.plan.declared import count_declared
from kimijax.runs.config import load_run_config

# No two sizes are equal, so a formula that takes one for another is caught.
SIZES = {"heads": 6, "head_dim": 10, "conv_size": 5, "group_size": 2, "q_rank": 7, "kv_rank": 11}
SIZES |= {"content_dim": 13, "shared_dim": 4, "value_dim": 17, "hidden": 19, "latent": 23}
SIZES |= {"experts": 29, "top_k": 3, "shared": 2}
BASE = {"vocab_size": 31, "width": 37, "layers": 3, "mlp": {"hidden": 41}}
TOWER = {"width": 24, "heads": 2, "layers": 3, "hidden": 7, "table_size": 5, "patch_size": 4}


def built_in(family):
    kinds = {kind: cls for kind, cls in family.kinds.items() if "kimijax.config" in cls.__module__}
    return [
        {"kind": kind} | {key: size for key, size in SIZES.items() if key in cls.model_fields}
        for kind, cls in kinds.items()
    ]


@pytest.mark.parametrize(
    "change",
    [
        *({"pattern": ["it"], "mixers": {"it": mixer}} for mixer in built_in(MixerConfig)),
        *({"moe": ffn} for ffn in built_in(FeedForwardConfig)),
        {"pattern": ["mla"]},
        {"residual": "full_attnres"},
        {"residual": {"kind": "block_attnres", "block_size": 4}},
        {"tie_embeddings": True},
        {"vision": TOWER},
    ],
    ids=str,
)
def test_formulas_count_what_the_layers_declare(change):
    config = validate(ModelConfig, BASE | change)
    assert count_parameters(config) == count_declared(config)


@pytest.mark.parametrize("preset", ["kimi-vl", "kimi-k2.5", "kimi-k3"])
def test_formulas_count_the_released_models(preset):
    config = load_run_config(preset).model
    assert count_parameters(config) == count_declared(config)


def test_a_subclass_is_counted_by_what_it_builds(monkeypatch):
    monkeypatch.setattr(MixerConfig, "kinds", dict(MixerConfig.kinds))

    class Wider(MLAConfig):
        kind: str = "wider"

        def build(self, width, norm_eps, init):
            layer = super().build(width, norm_eps, init)
            layer.extra = gain(100)
            return layer

    plain, wider = (validate(ModelConfig, BASE | {"pattern": [kind]}) for kind in ("mla", "wider"))
    assert count_parameters(wider)[0] == count_parameters(plain)[0] + 3 * 100
