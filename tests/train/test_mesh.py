import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kimijax import checkpoint, params, sharding
from kimijax.data import Batch
from kimijax.errors import UserError
from kimijax.layers import Context, KDAConfig
from kimijax.layers.heads import attend
from kimijax.models import LanguageModel
from kimijax.optim.newton_schulz import orthogonalize
from kimijax.sharding import MeshConfig
from kimijax.testing import check_mixer
from kimijax.train import load_run_config
from kimijax.train.feed import to_devices
from kimijax.train.step import Stepper

SMALL = {
    "model": {"vocab_size": 20, "width": 16, "layers": 2, "pattern": ["kda", "mla"]},
    "model.mixers.mla.rope": "rope",
    "model.moe": {"balance_loss": 0.1, "groups": 2},
    "optimizer.threshold": 0.002,
}


@pytest.mark.four_devices
def test_nothing_depends_on_how_arrays_are_split(tmp_path):
    with jax.set_mesh(MeshConfig(data=1, fsdp=2).build()):
        split_rows = jax.device_put(np.ones((2, 2), np.float32), sharding.spec("embed _"))
        np.testing.assert_allclose(jax.jit(orthogonalize)([split_rows])[0], 0.3482, atol=1e-4)

        q = np.float32([[120, 50], [400, 50]]).reshape(2, 1, 2, 1)  # a row for each device
        one, context = np.ones_like(q), Context.of(jnp.zeros((2, 1), int))
        reported = jax.jit(lambda: attend(q, one, one, context, 1.0)[1])()
        assert reported["max_logit"].value.tolist() == [400, 50]

    check_mixer(KDAConfig(heads=2, head_dim=8))

    config = load_run_config("tiny", SMALL).model
    with jax.set_mesh(mesh := MeshConfig(fsdp=2, expert=2).build()):
        saved = params.arrays(LanguageModel.create(config, mesh=mesh))
        assert saved["spans.0.layers.1.ffn.experts.up"].addressable_shards[0].data.shape == (
            1,
            4,
            8,
            48,
        )
        writer = checkpoint.Writer(tmp_path)
        writer.save(1, {}, weights=saved)
        writer.close()
    assert jax.tree.all(
        jax.tree.map(np.array_equal, saved, params.arrays(LanguageModel.create(config)))
    )
    for mesh in (MeshConfig(data=1, tensor=2).build(), sharding.single_device()):
        outline = params.arrays(LanguageModel.outline(config, mesh))
        restored = checkpoint.restore(tmp_path / "1", "weights", outline)
        assert jax.tree.all(jax.tree.map(np.array_equal, restored, saved))
        assert all(restored[name].sharding == outline[name].sharding for name in outline)

    with pytest.raises(UserError, match=r"cannot be split 3 ways, as mesh\.fsdp asks"):
        LanguageModel.outline(config, MeshConfig(fsdp=3).build())


@pytest.mark.slow
@pytest.mark.four_devices
def test_a_step_is_the_same_on_every_mesh():
    config = load_run_config("tiny", SMALL)
    tokens, targets = np.random.default_rng(0).integers(0, 20, (2, 8, 12), np.int32)
    segment_ids = np.cumsum(tokens == 0, axis=1, dtype=np.int32)
    batch = Batch(tokens, targets, segment_ids, 0 * tokens, np.ones((8, 12), np.float32))

    def step(**sizes):
        with jax.set_mesh(mesh := MeshConfig(**sizes).build()):
            model = LanguageModel.create(config.model, mesh=mesh)
            stepper = Stepper(config, model)
            state = stepper.start(params.arrays(model))
            return jax.tree.leaves(stepper.step(state, to_devices(batch, 2), np.float32(1e-3)))

    single = step(data=1)
    for sizes in ({"data": 2, "context": 2}, {"fsdp": 2, "tensor": 2}, {"expert": 4}):
        for found, expected in zip(step(**sizes), single, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_too_large_a_mesh_is_explained():
    with pytest.raises(UserError, match="needs 64 devices"):
        MeshConfig(fsdp=64).build()
