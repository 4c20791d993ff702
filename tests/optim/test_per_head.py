import jax
import numpy as np
import pytest

from kimijax import params
from kimijax.config.base import validate
from kimijax.models import LanguageModel
from kimijax.optim import Clip, OptimizerConfig, Role, muon
from kimijax.train import load_run_config
from tests.optim.test_muon_clip import moonlight_direction

ROLES = {
    "kv": Role("matrix", clip=Clip(((4, 0.5), (2, 0.0)), "attention"), per_head=(4, 2)),
    "embed": Role("embedding"),
}


@pytest.mark.parametrize(("kind", "shrink"), [("per_head_muon", 1), ("per_head_muon_clip", 0.5)])
def test_each_part_of_each_head_is_its_own_matrix(kind, shrink):
    rng = np.random.default_rng(0)
    shapes = {"kv": (3, 5, 12), "out": (12, 5), "embed": (7, 5)}
    grads = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights = jax.tree.map(np.zeros_like, grads)
    optimizer = validate(OptimizerConfig, {"kind": kind}).build(1.0, ROLES, np.float32)
    logits = {"attention": np.float32([[400, 50]] * 3)}
    updates, _ = jax.jit(optimizer.update)(
        grads, optimizer.init(weights), weights, max_logits=logits
    )

    direction = np.vectorize(moonlight_direction, signature="(m,n)->(m,n)")
    blocks = [direction(block) for block in np.split(grads["kv"].astype("f8"), [4, 6, 10], -1)]
    blocks[0] *= shrink
    np.testing.assert_allclose(updates["kv"], -np.concatenate(blocks, -1), atol=2e-5)
    np.testing.assert_allclose(updates["out"], -direction(grads["out"].astype("f8")), atol=2e-5)


def test_only_queries_keys_and_values_are_split():
    changes = {"model.vocab_size": 9, "model.pattern": ["kda", "mla", "gqa"], "model.layers": 3}
    roles = params.roles(LanguageModel(load_run_config("tiny", changes).model))
    split = {name.partition("layers.")[2]: r.per_head for name, r in roles.items() if r.per_head}
    assert split == {
        **{f"{layer}.mixer.{name}": (16,) for layer in (0, 2) for name in "qkv"},
        "1.mixer.q": (24,),
        "1.mixer.kv_up": (16, 16),
    }


def test_heads_that_do_not_fit_are_named():
    weights = {"kv": np.ones((2, 8)), "embed": np.ones((2, 2))}
    with pytest.raises(ValueError, match="kv has 8 columns"):
        muon(1.0, ROLES, per_head=True).init(weights)
