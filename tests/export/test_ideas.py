"""The ideas of configs/ideas in PyTorch, in a process that cannot import JAX."""

import jax
import numpy as np
import pytest

from kimijax import params
from kimijax.decode import Engine, Request
from kimijax.export import export_model
from kimijax.export.expectation import expectation, gradients
from tests.export import zoo
from tests.ideas import zoo as ideas


@pytest.mark.slow
@pytest.mark.parametrize("name", ideas.OVERRIDES)
def test_an_idea_has_the_same_logits_gradients_and_text(name, pytorch, tmp_path, caplog):
    model, folder = ideas.model(name), tmp_path / name
    weights = jax.device_get(params.arrays(model))
    zoo.save_run(tmp_path / "run", model.config, weights, plugins=[ideas.PLUGINS[name]])
    export_model(tmp_path / "run", folder, verified=False)
    assert not caplog.records  # Such a warning would say that it decodes without a cache.

    expected = expectation(model)
    if "targets" not in expected:  # A class of transformers computes it.
        expected |= gradients(model, expected["tokens"], None)
    np.savez(tmp_path / "expected.npz", **expected)
    result = pytorch("check", folder, tmp_path / "expected.npz")
    assert result["unloaded"] == []
    for kind in ("logit", "short", "packed", "decoding"):
        assert result.get(f"{kind}_error", 0) < 1e-4
    assert result["gradient_error"] < 1e-3

    engine = Engine(model, max_length=96, slots=1, chunk=16)
    [ours] = engine.generate([Request(list(b"Once upon a time"), max_tokens=70, temperature=0)])
    theirs = pytorch("greedy", folder, "Once upon a time", 70)["tokens"]
    assert theirs == ours.tokens[: len(theirs)]
    assert len(theirs) == 70 or theirs[-1] == 256
    if (folder / "layers_kimijax.py").exists():
        assert max(pytorch("padding_and_packing", folder)) < 1e-4
        assert pytorch("generation", folder)
        assert pytorch("runs_in_bfloat16", folder)
        assert np.isfinite(list(pytorch("from_config", folder)[1].values())).all()
