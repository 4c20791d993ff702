import numpy as np
import optax
import pytest

from kimijax import params
from kimijax.config.base import validate
from kimijax.data import Batch
from kimijax.errors import UserError
from kimijax.models import LanguageModel
from kimijax.optim import Clip, OptimizerConfig, Role, muon, muon_clip
from kimijax.optim.optimizers import with_lr_factors
from kimijax.train import load_run_config
from tests.train.test_step import ONE_LAYER, one_step

KINDS = "adamw", "muon", "muon_clip", "per_head_muon", "per_head_muon_clip"
FACTORS = {"optimizer.embedding_lr_factor": 8, "optimizer.head_lr_factor": 0.25}
ROLES = {"table": Role("embedding"), "q": Role("matrix", clip=Clip(((2, 0.5),), "attention"))}


def after_a_step(optimizer, weights, grads):
    logits = {"attention": np.float32([400, 50])}
    updates, _ = optimizer.update(grads, optimizer.init(weights), weights, max_logits=logits)
    return optax.apply_updates(weights, updates)


@pytest.mark.parametrize(
    "build",
    [
        lambda lr, decay: muon(lr, ROLES, weight_decay=decay),
        lambda lr, decay: muon_clip(lr, ROLES, weight_decay=decay),
        lambda lr, decay: optax.with_extra_args_support(optax.lion(lr, weight_decay=decay)),
    ],
    ids=["muon", "muon_clip", "lion"],
)
def test_a_factor_is_another_rate_with_the_same_decay_and_clip(build):
    rng, factors = np.random.default_rng(0), {"table": 3.0, "q": 0.2}
    weights, grads = ({k: rng.standard_normal((5, 4), np.float32) for k in ROLES} for _ in "wg")
    found = after_a_step(with_lr_factors(build(0.1, 0.5), factors), weights, grads)
    for name, factor in factors.items():
        expected = after_a_step(build(0.1 * factor, 0.5 / factor), weights, grads)
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_every_optimizer_gives_the_embedding_and_the_head_their_factors(kind):
    config = validate(
        OptimizerConfig, {"kind": kind, "embedding_lr_factor": 8, "head_lr_factor": 2}
    )
    kinds = "embedding", "head", "matrix", "gain", "filter", "other"
    assert [config.lr_factor(Role(kind), (3, 5)) for kind in kinds] == [8, 2, 1, 1, 1, 1]


@pytest.mark.parametrize("tied", [False, True])
def test_a_training_step_moves_only_those_weights_differently(tied):
    tokens = np.random.default_rng(0).integers(0, 20, (2, 8), np.int32)
    batch = Batch(tokens, tokens[::-1], 0 * tokens, 0 * tokens, np.ones((2, 8), np.float32))
    common = {"model.tie_embeddings": tied}
    factors = {"embedding": 8} if tied else {"embedding": 8, "head": 0.25}
    settings = {f"optimizer.{name}_lr_factor": factor for name, factor in factors.items()}
    usual, found = (one_step(common | more, batch, 1)[0].weights for more in ({}, settings))
    model = load_run_config("tiny", ONE_LAYER | common).model
    for name, start in params.arrays(LanguageModel.create(model)).items():
        decayed = (1 - 0.01 * 0.1) * start
        expected = decayed + factors.get(name, 1) * (usual[name] - decayed)
        np.testing.assert_allclose(found[name], expected, atol=1e-6, err_msg=name)


def test_a_tied_model_refuses_a_rate_for_the_head():
    with pytest.raises(UserError, match=r"head_lr_factor.*tie_embeddings.*embedding_lr_factor"):
        load_run_config("tiny", FACTORS | {"model.tie_embeddings": True})


def test_factors_are_part_of_a_runs_identity_only_when_used_and_survive_a_change_of_kind():
    plain = load_run_config("tiny")
    assert not any("factor" in key for key in plain.identity()["optimizer"])
    changed = plain.override(FACTORS).override({"optimizer": "adamw"}).identity()["optimizer"]
    assert (changed["embedding_lr_factor"], changed["head_lr_factor"]) == (8, 0.25)
