import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kimijax
from kimijax import params, sharding
from kimijax.config.mesh import MeshConfig
from kimijax.data import Batch
from kimijax.export import export_model
from kimijax.layers.stats import Stat
from kimijax.models import LanguageModel
from kimijax.train import load_run_config
from kimijax.train.sharded_batch import to_devices
from kimijax.train.step import TrainStep
from tests.export import zoo
from tests.models import every_seam
from tests.optim.test_muon_clip import moonlight_direction

EVERY_LAYER = load_run_config(
    "tiny",
    {
        "model": {"vocab_size": 20, "layers": 3, "pattern": ["kda", "mla", "gqa"]},
        "model.init_std": 0.125,
        "model.mixers.mla.q_rank": 32,
        "model.mlp.hidden": 64,
        "model.moe": {"experts": 4, "hidden": 32, "bias_rate": 0},
        "train.grad_clip": None,
    },
)
TOKENS = np.random.default_rng(0).integers(0, 20, (2, 9), np.int32)
BATCH = Batch(TOKENS[:, :-1], TOKENS[:, 1:], *np.zeros((2, 2, 8), np.int32), np.ones((2, 8), "f"))


def sized(width, base_width, changes=()):
    config = EVERY_LAYER.override({"model.mup_base_width": base_width, **dict(changes)})
    return config.override({"model": config.model.resized(width).to_raw()})


def trained(config, steps, lr, mesh=None, **options):
    with jax.set_mesh(mesh := mesh or sharding.single_device()):
        model = LanguageModel.create(config.model, mesh=mesh)
        train_step = TrainStep(config, model, **options)
        state = train_step.initial_state(params.arrays(model))
        for _ in range(steps):
            state, _ = train_step.jitted(state, to_devices(BATCH), np.float32(lr))
    return params.with_arrays(model, state.weights)


def sort_of(path, tied):
    """The columns of Tensor Programs V's table 3, filled in by name."""
    name = path.rpartition(".")[2]
    if name in ("head", "router", "decay_down", "gate_down", "query"):
        return "output"
    if tied and name == "final_norm":
        return "output"
    if name.endswith(("embedding", "norm", "conv", "a_log", "bias", "decay_up", "gate_up")):
        return "input"
    return "hidden"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("ratio", [0.25, 1, 4])
def test_initial_values_are_the_usual_ones_times_the_tables_scale(ratio, tied):
    k3 = {"mixers.mla.kind": "gated_mla", "moe": {"kind": "stable_latent_moe", "latent": 16}}
    usual = sized(32, None).model.override(k3 | {"tie_embeddings": tied})
    found = LanguageModel.create(usual.override({"mup_base_width": round(32 / ratio)}))
    scales = {"input": 1, "hidden": ratio**-0.5, "output": 1 / ratio}
    for path, value in params.arrays(LanguageModel.create(usual)).items():
        expected = scales[sort_of(path, tied)] * np.asarray(value)
        np.testing.assert_array_equal(params.arrays(found)[path], expected, path)


def spectral_step(gradient, more_rows, more_cols):
    """Muon's step with the base shape's spectral norm, times the growth of sqrt(cols / rows)."""
    rows, cols = gradient.shape
    orthogonal = moonlight_direction(gradient) / np.sqrt(max(rows, cols))
    at_base = np.sqrt(max(rows / more_rows, cols / more_cols))
    return orthogonal * at_base * np.sqrt(more_cols / more_rows)


def first_direction(gradient, role, sort, kind, ratio):
    more_rows, more_cols = (1 if sort == fixed else ratio for fixed in ("input", "output"))
    if kind == "adamw" or role.kind != "matrix":
        return np.sign(gradient) / more_rows
    step = np.vectorize(spectral_step, signature="(m,n),(),()->(m,n)")
    if kind == "muon" or not role.per_head:
        return step(gradient, more_rows, more_cols)
    heads = np.split(gradient, gradient.shape[-1] // role.per_head[0], -1)
    return np.concatenate([step(head, more_rows, 1) for head in heads], -1)


@pytest.mark.parametrize(
    ("kind", "tied"), [("adamw", False), ("adamw", True), ("muon", False), ("per_head_muon", True)]
)
def test_a_step_follows_the_table_and_the_spectral_condition(kind, tied):
    """With 16 experts and a base width of 8, the router's longer side changes on the way."""
    config = sized(
        32, 8, {"optimizer": kind, "model.tie_embeddings": tied, "model.moe.experts": 16}
    )
    start = LanguageModel.create(config.model)
    weights, rng = jax.device_get(params.arrays(start)), np.random.default_rng(0)
    gradients = {
        path: rng.choice([-1, 1], x.shape) * rng.uniform(1, 2, x.shape)
        for path, x in weights.items()
    }

    def with_these_gradients(model, batch):
        loss = sum(jnp.sum(x * gradients[path]) for path, x in params.arrays(model).items())
        load = Stat(jnp.ones((1, 16), int), "sum")
        return loss, {f"spans.0.layers.{layer}.ffn.expert_load": load for layer in (1, 2)}

    found = params.arrays(trained(config, 1, 0.5, loss=with_these_gradients))
    for path, role in params.roles(start).items():
        direction = first_direction(gradients[path], role, sort_of(path, tied), kind, 4)
        decay = 0 if role.kind == "other" else 0.1
        expected = weights[path] - 0.5 * (direction + decay * weights[path])
        np.testing.assert_allclose(found[path], expected, atol=2e-5, err_msg=path)


@pytest.mark.parametrize("kind", ["adamw", "muon", "per_head_muon_clip"])
def test_at_the_base_width_every_rate_is_the_usual_one(kind):
    config = sized(48, 48, {"optimizer": kind})
    model = LanguageModel(config.model)
    shapes, roles = params.specs(model), params.roles(model)
    assert {config.optimizer.lr_factor(roles[path], shapes[path].shape) for path in roles} == {1}


def test_the_base_width_need_not_make_a_valid_model():
    config = sized(64, 8, {"model.mixers.gqa.group_size": 4, "model.moe.quantize": "int4"})
    growth = params.roles(LanguageModel(config.model))["spans.0.layers.2.mixer.k"].growth
    assert growth == params.Growth(8, 8)


def test_the_setting_survives_the_size_dial_and_is_otherwise_no_part_of_a_runs_identity():
    assert "mup_base_width" not in EVERY_LAYER.identity()["model"]
    assert not EVERY_LAYER.model.uses_mup
    assert sized(128, 64).identity()["model"]["mup_base_width"] == 64
    assert sized(128, 64).model.uses_mup


def test_an_export_needs_no_multiplier(tmp_path):
    """The folder's config.json knows nothing of muP, and gives the same logits."""
    config = zoo.model_config({**zoo.DENSE_GQA, "tie_embeddings": True, "mup_base_width": 6})
    model = zoo.save_run(tmp_path / "run", config, params.arrays(LanguageModel.create(config)))
    export_model(tmp_path / "run", tmp_path / "export", dtype="float32", verified=False)
    (tmp_path / "export/kimijax.json").unlink()
    back = kimijax.load(tmp_path / "export")
    assert not back.config.uses_mup
    np.testing.assert_allclose(back(TOKENS).logits, model(TOKENS).logits, atol=1e-7)


@pytest.mark.slow
@pytest.mark.four_devices
def test_a_mesh_gives_the_same_steps():
    config = sized(32, 8, {"model.layers": 1, "model.pattern": ["mla"], "model.dense_layers": 0})
    config = config.override({"optimizer.threshold": 0.002, "optimizer.eps": 1e-4})
    alone, split = (
        params.arrays(trained(config, 2, 0.01, mesh))
        for mesh in (None, MeshConfig(fsdp=2, tensor=2).build())
    )
    for path, expected in alone.items():
        np.testing.assert_allclose(split[path], expected, atol=1e-5, err_msg=path)


def coordinates(model):
    output = model(BATCH.tokens)
    found = {"features": output.hidden / model.final_norm[...], "logits": output.logits}
    for name in ("stream_size", "max_logit", "expert_scores", "source_weights"):
        values = [stat.value for path, stat in output.stats.items() if path.endswith(name)]
        found[name] = np.concatenate([np.ravel(value) for value in values])
    return found


def changes_in_five_steps(config):
    before = coordinates(LanguageModel.create(config.model))
    after = coordinates(trained(config, 5, 5e-3))
    return {name: np.sqrt(np.mean(np.square(after[name] - before[name]))) for name in before}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tied"),
    [
        ("muon", True),
        *(
            pytest.param(kind, False, marks=pytest.mark.exhaustive)
            for kind in ("adamw", "per_head_muon")
        ),
    ],
)
def test_coordinates_change_as_much_at_eight_times_the_width(kind, tied):
    """The bound allows for an output weight's initial values, which fade as 1 / sqrt(width)."""
    changes = {"optimizer": kind, "model.tie_embeddings": tied}
    narrow, wide, without = (
        changes_in_five_steps(sized(*widths, changes))
        for widths in ((64, 64), (512, 64), (512, None))
    )
    for name, size in narrow.items():
        assert 8**-0.5 < wide[name] / size < 8**0.5, name
    for name in ("stream_size", "max_logit"):
        assert without[name] / narrow[name] > 8**0.5, name


def test_the_weights_of_an_embedding_a_norm_a_head_and_a_loss_have_rules_too():
    roles = params.roles(LanguageModel(every_seam.config(mup_base_width=4)))
    expected = {"embedding": (1, 1), "embedding_layer.up": (1, 4), "loss.project": (4, 4)}
    expected |= {"final_norm_layer.bias": (1, 1), "head_layer.scale": (1, 1), "head": (4, 1)}
    for path, growth in expected.items():
        assert roles[path].growth == params.Growth(*growth), path
