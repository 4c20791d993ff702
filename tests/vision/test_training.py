import dataclasses
import shutil

import jax
import numpy as np
import pytest

import kimijax
from kimijax import params
from kimijax.config.mesh import MeshConfig
from kimijax.errors import UserError
from kimijax.models import LanguageModel
from kimijax.runs.corpora import open_corpora
from kimijax.runs.stages import stages_of
from kimijax.train import RunFolder, load_run_config, plan, train
from kimijax.train.hardware_plan import lower_step
from kimijax.train.objectives import objectives_of
from kimijax.train.step import TrainStep


def last(folder):
    return params.arrays(kimijax.load(folder))


def test_it_learns_to_name_colours_while_it_learns_text(seeing):
    *_, row = RunFolder(seeing).metrics()
    first = next(row for row in RunFolder(seeing).metrics() if "eval_loss" in row)
    assert row["eval_accuracy"] == 1 > first["eval_accuracy"]
    assert row["eval_vision_loss"] < 0.1 < row["eval_loss"] < first["eval_loss"]


def test_a_resumed_run_ends_with_the_same_weights(config, seeing, tmp_path):
    folder = RunFolder(shutil.copytree(seeing, tmp_path / "run"))
    shutil.rmtree(folder.latest_checkpoint())
    folder.write_record(dataclasses.replace(RunFolder(seeing).record(), status="running"))
    train(config, folder.path)
    jax.tree.map(np.testing.assert_array_equal, last(folder.path), last(seeing))
    with pytest.raises(UserError, match=f"^{folder.path} .*--out"):
        train(config.override({"data.vision.start": 0}), folder.path)


@pytest.mark.slow
def test_a_text_model_gains_a_tower_and_a_stage_trains_only_the_projector(config, tmp_path):
    text = config.override({"model.vision": None, "data.vision": None, "train.steps": 1})
    train(text, tmp_path / "text")
    stages = {"join": {"steps": 2, "trains": "projector"}}
    joined = config.override({"init": str(tmp_path / "text"), "stages": stages})
    train(joined, tmp_path / "joined")
    fresh = LanguageModel.create(joined.model.override({"vocab_size": 273}))
    before, after = params.arrays(fresh) | last(tmp_path / "text"), last(tmp_path / "joined")
    moved = {path for path in after if not np.array_equal(before[path], after[path])}
    assert moved == {path for path in after if path.startswith("projector.")}


def test_stages_carry_on_through_both_kinds_of_row(config):
    def rows(changes):
        run = config.override({"data.vision.start": 0, **changes})
        with jax.set_mesh(run.mesh.build()):
            objectives = objectives_of(stages_of(run), open_corpora(run))
            return [
                np.asarray(next(objective.batches(step, 1)).tokens)
                for objective in objectives
                for step in range(objective.stage.start, objective.stage.stop)
            ]

    staged = rows({"stages": {"a": {"steps": 2}, "b": {"steps": 1}}})
    np.testing.assert_array_equal(staged, rows({"train.steps": 3}))


def first_step(config, mesh, microbatches):
    config = config.override({"model.vocab_size": 273, "data.vision.start": 0})
    with jax.set_mesh(mesh):
        [objective] = objectives_of(stages_of(config), open_corpora(config))
        model = LanguageModel.create(config.model, mesh=mesh)
        batch = next(objective.batches(0, microbatches))
        trainable = {path: params.arrays(model)[path] for path in params.roles(model)}
        return batch, jax.jit(TrainStep(config, model)._accumulate)(model, trainable, batch)[:2]


@pytest.mark.slow
@pytest.mark.eight_devices
def test_meshes_and_microbatches_give_the_gradients_of_one_device(config):
    config = config.override({"model.remat": "layer", "data.vision.share": 0.25})
    _, expected = first_step(config, MeshConfig(data=1).build(), 1)
    mesh = MeshConfig(fsdp=2, tensor=2, context=2)
    batch, found = first_step(config, mesh.build(), 2)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5 * np.abs(y).max() + 1e-8)
    changes = {"mesh": mesh.to_raw(), "train.microbatches": 2, "data.vision.start": 0}
    lowered = lower_step(config.override(changes | {"model.vocab_size": 273}), jax.devices())
    planned = lowered.args_info[0][1]
    assert [x.shape for x in jax.tree.leaves(planned)] == [x.shape for x in jax.tree.leaves(batch)]


def test_the_towers_flops_follow_the_share_and_not_its_schedule(config):
    def flops(**vision):
        changes = {"data.vision": vision, "model.vocab_size": 273}
        return plan(config.override(changes)).flops_per_token

    tower = 3 * config.model.vision.flops_per_patch(32, config.model.width) * 32 / 32
    assert flops(share=0.5) - flops(share=0) == pytest.approx(0.5 * tower)
    assert flops(share=0.1, start=0.8) == flops(share=0.1, start=0)


@pytest.mark.parametrize(
    ("preset", "total"), [("kimi-k2.5", 1_026_879_353_328), ("kimi-vl", 16_407_654_384)]
)
def test_presets_have_the_published_counts(preset, total):
    assert plan(load_run_config(preset)).params_total == total


def test_text_runs_keep_their_identity_and_media_need_a_tower():
    identity = load_run_config("tiny").identity()
    assert "vision" not in identity["model"] and "vision" not in identity["data"]
    with pytest.raises(UserError, match=r"model\.vision"):
        load_run_config("tiny", {"data.vision.sources": "x"})
