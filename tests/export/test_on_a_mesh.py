import json

import jax
import pytest
from typer.testing import CliRunner

import kimijax
from kimijax import params
from kimijax.cli import app
from kimijax.errors import UserError
from kimijax.export import export_model, import_model
from kimijax.export.hf import weight_map
from tests.export import zoo


@pytest.mark.slow
@pytest.mark.four_devices
def test_models_load_and_score_on_a_mesh(tmp_path, monkeypatch):
    check_every_format_is_read_shard_by_shard(tmp_path, monkeypatch)
    check_eval_gives_the_same_score(tmp_path / "eval")


def check_every_format_is_read_shard_by_shard(tmp_path, monkeypatch):
    config = zoo.model_config(zoo.CASES["kimijax-everything"])
    weights = zoo.random_weights(config)
    zoo.save_run(tmp_path / "run", config, weights)
    monkeypatch.setattr(weight_map, "BLOCK_ELEMENTS", 500)  # row blocks that straddle shards
    export_model(tmp_path / "run", tmp_path / "exported", verified=False)
    import_model(tmp_path / "exported", tmp_path / "imported")
    for name in ("run", "exported", "imported"):
        model = kimijax.load(tmp_path / name, mesh={"fsdp": 2, "expert": 2})
        zoo.assert_same_weights(model, weights)
        held = sum(x.addressable_shards[0].data.size for x in jax.tree.leaves(params.arrays(model)))
        assert held < 0.55 * sum(x.size for x in weights.values())


def check_eval_gives_the_same_score(tmp_path):
    zoo.save_run(tmp_path / "run", zoo.model_config(zoo.CASES["llama-plain"] | {"layers": 1}))
    (tmp_path / "text.txt").write_text("One text, on one device and on four. " * 9)

    def score(*options):
        command = ["eval", str(tmp_path / "run"), "--data", str(tmp_path / "text.txt"), "--json"]
        result = CliRunner().invoke(app, [*command, *options], catch_exceptions=False)
        return {key: x for key, x in json.loads(result.stdout).items() if x is not None}

    assert score("--set", "mesh.fsdp=4") == pytest.approx(score(), rel=1e-5)
    with pytest.raises(UserError, match="mesh"):
        score("--set", "seed=1")
