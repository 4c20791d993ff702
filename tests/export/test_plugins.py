"""Exporting a model with plugins: what is translated, what is refused, and the way back."""

import re
import shutil
import textwrap

import numpy as np
import pytest

import kimijax
from kimijax.config.base import Component
from kimijax.config.plugins import load_plugins
from kimijax.errors import UserError
from kimijax.export import export_model, import_model, verify
from kimijax.export.expectation import expectation
from kimijax.export.translate import translate
from kimijax.testing import check_export
from tests.export import zoo
from tests.models import every_seam

PLUGIN = """\
import jax
import jax.numpy as jnp

from kimijax import layers
from kimijax.params import linear


class Config_{kind}(layers.MixerConfig):
    kind: str = "{kind}"
    chunk: int = 6

    def build(self, width, norm_eps, init):
        return Own(width, init)

    def flops_per_token(self, width, seq_len):
        return 0
{config}

class Own(layers.Mixer):
    def __init__(self, width, init):
        self.type = init.matrix((width, width), "embed _")

    def __call__(self, x, context, cache=None):
        y = linear(x, self.type)
        {statement}
        return y, cache, {{}}
"""
CALLBACK = "y = jax.lax.lgamma(jax.scipy.special.i0e(y) + 1)"
SUPPLIED = """\
import torch


class Own:
    def forward(self, x, context):
        return (torch.special.i0e(self.type_(x)) + {one}).lgamma()
"""


@pytest.fixture(scope="module", autouse=True)
def own_kinds():
    """Loading every_seam.py as a plugin replaces the kinds that other tests have imported."""
    with pytest.MonkeyPatch.context() as patch:
        for family in Component.__subclasses__():
            patch.setattr(family, "kinds", dict(family.kinds))
        yield


@pytest.fixture
def plugin(tmp_path, request):
    """Save a run whose one mixer has this statement, and return its model."""

    def save(statement, config="", layers=1):
        kind = re.sub(r"\W", "_", request.node.name)
        text = PLUGIN.format(kind=kind, statement=statement, config=textwrap.indent(config, "    "))
        (file := tmp_path / "own.py").write_text(text)
        load_plugins([file])
        settings = zoo.model_config({"pattern": [kind], "layers": layers})
        return zoo.save_run(tmp_path / "run", settings, plugins=[str(file)])

    return save


@pytest.fixture
def judged(pytorch, tmp_path):
    def export(model, **options):
        export_model(tmp_path / "run", tmp_path / "out", verified=False, **options)
        np.savez(tmp_path / "expected.npz", **(expected := expectation(model)))
        result = pytorch("check", tmp_path / "out", tmp_path / "expected.npz")
        return verify.judge(result, expected["logits"])

    return export


@pytest.fixture(scope="module")
def seams(tmp_path_factory):
    root = tmp_path_factory.mktemp("seams")
    load_plugins([every_seam.__file__])
    config = every_seam.config(layers=3)
    model = kimijax.models.LanguageModel.create(config)
    rng = np.random.default_rng(0)
    arrays = kimijax.params.arrays(model).items()
    weights = {k: np.asarray(x + 0.1 * rng.standard_normal(x.shape), "f") for k, x in arrays}
    zoo.save_run(root / "run", config, weights, plugins=[every_seam.__file__])
    return export_model(root / "run", root / "out"), weights


def test_every_seam_is_verified_in_logits_decoding_and_gradients(seams):
    verification = seams[0].verification
    assert verification.status == "verified"
    assert 0 < verification.decoding_error < 1e-4
    assert 0 < verification.gradient_error < 1e-3


def test_every_seam_pads_packs_generates_and_runs_in_bfloat16(seams, pytorch):
    assert max(pytorch("padding_and_packing", seams[0].out)) < 1e-4
    for check in ("generation", "other_ways_to_call", "runs_in_bfloat16", "checkpointing"):
        assert pytorch(check, seams[0].out)


def test_the_source_names_weights_and_variables_and_quotes_the_original(seams):
    source = (seams[0].out / "layers_kimijax.py").read_text()
    assert "self.out = Linear(8, 16)" in source
    assert "# q, v = (layers.split_heads(linear(x, w), 2) for w in (self.q, self.v))\n" in source
    assert "q = self.q(x).unflatten(-1, (2, -1))\n" in source
    assert not re.search(r"\b_\d+\b|import.*jax\b(?<!_kimijax)", source)


def test_an_export_comes_back_without_its_loss(seams, tmp_path):
    import_model(seams[0].out, tmp_path / "run")
    kept = {path: x for path, x in seams[1].items() if not path.startswith("loss.")}
    for folder in (seams[0].out, tmp_path / "run"):
        zoo.assert_same_weights(kimijax.load(folder), kept)


@pytest.mark.slow
def test_the_plugins_of_an_export_run_only_when_trusted(seams, cli, tmp_path):
    refused = cli("import", seams[0].out, "--out", tmp_path / "run")
    assert refused.returncode and "--trust-plugins" in refused.stderr
    trusted = cli("import", seams[0].out, "--out", tmp_path / "run", "--trust-plugins")
    assert trusted.returncode == 0, trusted.stderr


def test_a_copy_that_pytorch_saved_asks_for_its_plugins(seams, pytorch, tmp_path):
    pytorch("resave", seams[0].out, tmp_path)
    with pytest.raises(UserError, match="Copy the folder plugins"):
        kimijax.load(tmp_path)
    shutil.copytree(seams[0].out / "plugins", tmp_path / "plugins")
    assert kimijax.load(tmp_path).config.norm.kind == "seam_norm"
    zoo.edit_json(tmp_path / "config.json", {"plugins": ["../elsewhere.py"]})
    with pytest.raises(UserError, match="in the folder plugins"):
        kimijax.load(tmp_path, trust_plugins=True)


def test_edited_settings_are_refused_since_the_code_would_ignore_them(case, pytorch, tmp_path):
    shutil.copytree(case("kimijax-everything").folder, tmp_path / "out")
    zoo.edit_json(tmp_path / "out/config.json", {"mixers.gqa.rope.theta": 7.0})
    with pytest.raises(AssertionError, match="import the model into kimijax and export it"):
        pytorch("resave", tmp_path / "out", tmp_path / "again")


def test_an_adapter_around_a_linear_layer_counts_in_decoding_too(case, pytorch):
    assert pytorch("decoding_error_with_adapters", case("kimijax-everything").folder) < 1e-4


def test_soft_cap_and_qk_norm_take_our_class_and_come_back(make_case, assert_parity):
    settings = {"pattern": ["mla", "gqa"], "head": {"soft_cap": 1.5}, "loss": {"z_loss": 0.1}}
    own = make_case(
        zoo.model_config(settings | {f"mixers.{k}.qk_norm": True for k in ("mla", "gqa")})
    )
    assert_parity(own)
    assert kimijax.load(own.folder).config == own.config


@pytest.mark.parametrize("setting", [{"head": {"soft_cap": 9}}, {"mixers.gqa.qk_norm": True}])
def test_llama_is_not_chosen_for_what_it_would_ignore(setting, make_case):
    assert make_case(zoo.model_config(zoo.DENSE_GQA | setting)).exported.model_type == "kimijax"


def test_chunks_pad_the_length_and_a_mixer_without_a_cache_still_generates(
    plugin, judged, pytorch, tmp_path, caplog
):
    chunks = "jnp.pad(y, ((0, 0), (0, -y.shape[1] % 6), (0, 0))).reshape(len(y), -1, 6, 24)"
    model = plugin(f"y = {chunks}.cumsum(2).reshape(len(y), -1, 24)[:, : y.shape[1]]")
    assert judged(model).status == "verified"
    assert "{'forward': 6, 'decode': None}" in (tmp_path / "out/layers_kimijax.py").read_text()
    assert "Own cannot decode" in caplog.text
    assert pytorch("generation", tmp_path / "out")


def test_a_transformed_weight_goes_through_linear(plugin, judged):
    assert (
        judged(plugin("y = linear(y, self.type.replace(jnp.tanh(self.type[...])))")).status
        == "verified"
    )


def test_only_special_initial_values_are_listed(seams):
    source = (seams[0].out / "layers_kimijax.py").read_text()
    assert set(re.findall(r"initial = (.*)", source)) == {
        "{}",
        "{'weight': (1.0, 0.0)}",
        "{'scale': (1.0, 0.0)}",
    }


def test_a_shared_value_can_be_read_and_then_replaced(judged, tmp_path, plugin):
    statement = 'y, context.shared["y"] = y + context.shared.get("y", 0), y'
    assert judged(plugin(statement, layers=2)).status == "verified"


@pytest.mark.parametrize(
    "statement",
    [
        "y = jnp.sqrt(1 - jax.nn.sigmoid(y.astype('f') + 7) ** 2)",
        "y *= jnp.cos(context.positions[..., None].astype('f') @ jnp.linspace(0.1, 1, 24)[None])",
        "q = y[:, :, None]; bias = 0.3 * context.positions[:, None, None]; "
        "y = jax.nn.dot_product_attention(q, q, q, bias, is_causal=True)[:, :, 0]",
    ],
    ids=["gate", "angles", "bias"],
)
def test_bfloat16_keeps_what_needs_float32(statement, plugin, pytorch, tmp_path):
    plugin(statement)
    export_model(tmp_path / "run", tmp_path / "out", verified=False)
    assert pytorch("bfloat16_error", tmp_path / "out", 1024) < 0.05


def test_a_feed_forward_that_would_decode_wrongly_is_exported_without_caches(
    judged, tmp_path, caplog
):
    config = every_seam.config(layers=1, **{"mlp.has_cache": False})
    weights = kimijax.params.arrays(kimijax.models.LanguageModel.create(config))
    assert judged(zoo.save_run(tmp_path / "run", config, weights)).status == "verified"
    assert "reads other tokens" in caplog.text


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (CALLBACK, "the operation bessel_i0e has no translation"),
        ("y = y * jnp.array(range(y.shape[1]))[:, None]", "symbolic batch size and length"),
    ],
    ids=["operation", "length"],
)
def test_what_cannot_be_translated_is_named_with_its_line(statement, cause, plugin, tmp_path):
    plugin(statement)
    with pytest.raises(
        UserError, match=rf"Own.__call__ .*{cause}.* line 25: {re.escape(statement)}"
    ):
        export_model(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("one", "status"), [(1, "verified"), (1.1, "failed")])
def test_a_supplied_method_is_verified_like_any_other(one, status, plugin, judged, tmp_path):
    (tmp_path / "twin.py").write_text(SUPPLIED.format(one=one))
    assert judged(plugin(CALLBACK), pytorch=[tmp_path / "twin.py"]).status == status


def test_a_wrong_gradient_fails_the_verification(plugin, judged, tmp_path):
    (tmp_path / "twin.py").write_text(SUPPLIED.format(one="1 + 0 * x).detach().add(0"))
    found = judged(plugin(CALLBACK), pytorch=[tmp_path / "twin.py"])
    assert found.logit_error < 1e-4
    assert re.fullmatch(r"the gradient of model\.\S+ differs by .*", found.reason)


@pytest.mark.slow
def test_check_export_returns_the_source_or_names_the_fault(plugin):
    assert "class DepthNorm(Translated)" in check_export(every_seam.DepthNormConfig())
    with pytest.raises(AssertionError, match="bessel_i0e"):
        check_export(plugin(CALLBACK).config)


def test_a_plugin_can_name_its_own_pytorch_class(plugin, tmp_path):
    (tmp_path / "twin.py").write_text(SUPPLIED.format(one=1).replace("import torch", ""))
    model = plugin(CALLBACK, "\ndef pytorch(self):\n    from twin import Own\n    return Own\n")
    (tmp_path / "twin.py").unlink()  # The run has its own copy.
    files = translate(model.config)
    assert "i0e" in files["supplied_0_kimijax.py"]
    assert "class Own(SuppliedOwn, Translated)" in files["layers_kimijax.py"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("class Other: pass", "one of Own"), ("import jax", "imports jax"), ("class (", "line 1")],
    ids=["name", "jax", "syntax"],
)
def test_a_file_of_methods_that_cannot_work_is_refused(text, message, plugin, tmp_path):
    (tmp_path / "twin.py").write_text(text)
    with pytest.raises(UserError, match=message):
        translate(plugin("pass").config, [tmp_path / "twin.py"])
