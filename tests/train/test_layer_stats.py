"""What layers report, on its way to a run's files, its trackers and its report."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kimijax import layers, params, sharding
from kimijax.data import Batch, open_corpus
from kimijax.errors import UserError
from kimijax.evaluate.perplexity import evaluate
from kimijax.layers import Stat, stats
from kimijax.models import LanguageModel
from kimijax.report import build_report
from kimijax.storage.files import to_json
from kimijax.train import RunConfig, RunFolder, diagnostics, layer_stats, train
from kimijax.train.step import StepMetrics, TrainStep
from tests.models import every_seam

SPAN = "spans.0.layers.0"


def columns(reported, layers=3, **changes):
    config = every_seam.config(layers=layers, **changes)
    found = layer_stats.readings(reported, config)
    stored = layer_stats.by_depth(found, config) | {"stats": None}
    return json.loads(to_json([layer_stats.columns(found, layers), stored]))


@pytest.mark.parametrize(
    ("reduction", "whole", "by_layer"),
    [("mean", 0.5, [1, 0.5, 0]), ("max", 1, [1, 1, 0]), ("sum", 3, [2, 1, 0])],
)
@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16])
def test_values_and_layers_combine_by_the_reduction(reduction, whole, by_layer, dtype):
    value = np.array([[1, 1], [0, 1], [0, 0]], dtype)
    row, stored = columns({f"{SPAN}.ffn.on": Stat(value, reduction)})
    assert row == {"ffn/on": whole, "by_layer/ffn/on": by_layer}
    assert stored["sublayers"][3] == {
        "layer": 1,
        "part": "ffn",
        "kind": "seam_look_back",
        "on": [0, 1],
    }


@pytest.mark.parametrize("value", [np.True_, np.int32(2**31 - 1), np.array(1, jnp.bfloat16)])
def test_narrow_stats_add_up_over_many_batches(value):
    total = {}
    for count in range(300):
        total = stats.absorb(total, {"x": Stat(value, "sum")}, count)
    assert total["x"].value == 300 * int(value)


def test_a_layer_that_does_not_report_is_left_out():
    later = {"x": Stat(np.array([-2.0, -4.0]), "max"), "y": Stat(np.array([2.0, 4.0]), "mean")}
    row, stored = columns(stats.under(f"{SPAN}.mixer", stats.by_layer([(1, {}), (2, later)])))
    assert (row["mixer/x"], row["mixer/y"], row["by_layer/mixer/y"]) == (-2, 3, [None, 2, 4])
    assert ["x" in each for each in stored["sublayers"][::2]] == [False, True, True]


def test_what_is_not_finite_is_null_and_spares_the_other_layers():
    row, _ = columns({f"{SPAN}.ffn.x": Stat(np.array([math.inf, 1, -math.inf]), "mean")})
    assert row == {"ffn/x": None, "by_layer/ffn/x": [None, 1, None]}


def test_no_name_replaces_another():
    names = "kind", "loss", "expert_load", "stream_size", "x", "a/b.c <é>"
    reported = {f"{SPAN}.mixer.{name}": Stat(np.ones(3), "mean") for name in names}
    reported[f"{SPAN}.mixer_residual.x"] = Stat(np.full(3, 2), "mean")
    reported[f"{SPAN}.mixer_residual.stream_size"] = Stat(np.full(3, 3), "mean", probe=True)
    row, stored = columns(reported)
    scalars = {key: value for key, value in row.items() if not key.startswith("by_layer/")}
    assert scalars == {f"mixer/{name}": 1 for name in names} | {"residual/x": 2}
    assert stored["sublayers"][0] == {
        **{"layer": 0, "part": "mixer", "kind": "seam_sharing", "stream_size": 3, "residual/x": 2},
        **dict.fromkeys(["mixer/kind", "mixer/expert_load", "mixer/stream_size"], 1),
        **dict.fromkeys(["loss", "x", "a/b.c <é>"], 1),
    }


def test_one_name_with_two_reductions_is_two_stats():
    reported = {f"{SPAN}.mixer.x": Stat(np.ones(1), "sum")}
    reported["spans.0.layers.1.mixer.x"] = Stat(np.full(1, 2), "max")
    row, _ = columns(reported, layers=2, last_mixer="gqa")
    assert (row["mixer/x.sum"], row["by_layer/mixer/x.max"]) == (1, [None, 2])


def test_a_large_stat_is_stored_as_one_number_and_a_deep_model_logs_no_lists(caplog):
    depth, size = layer_stats.MOST_LAYERS + 1, layer_stats.MOST_VALUES + 1
    row, stored = columns({f"{SPAN}.ffn.big": Stat(np.ones((depth, size)), "sum")}, depth)
    assert row == {"ffn/big": depth * size} and stored["sublayers"][1]["big"] == size
    assert caplog.text.count("'ffn/big' has 4,097 values") == 1


class ReportingConfig(layers.NormConfig):
    kind: str = "reporting"
    case: int

    def build(self, width, norm_eps, init):
        return Reporting(self.case)


class Reporting(layers.Norm):
    def __init__(self, case):
        self.case = case

    def __call__(self, x, gain, context):
        return x, list(BAD.values())[self.case](x)


BAD = {
    "no reduction 'means'. Did you mean 'mean'": lambda x: {"x": Stat(x.mean(), "means")},
    "mixer_norm_layer reports 'x' without a reduction": lambda x: {"x": x.mean()},
    "reports 'x' as a Stat that holds no array": lambda x: {"x": Stat([x.min(), x.max()], "max")},
    "holds no array of real numbers": lambda x: {"x": Stat(x.mean() * 1j, "mean")},
    "as a dict of Stats": lambda x: Stat(x.mean(), "mean"),
    "cannot join the loss": lambda x: {"x": Stat(x.sum(), "loss", probe=True)},
}


@pytest.mark.parametrize(("case", "message"), list(enumerate(BAD)))
def test_a_bad_stat_is_refused_while_tracing(case, message):
    config = every_seam.config(layers=1, norm={"kind": "reporting", "case": case})
    with pytest.raises(UserError, match=message):
        jax.eval_shape(LanguageModel.create(config), np.zeros((1, 4), np.int32))


def test_only_heads_that_can_be_clipped_count_as_clipped():
    mixers = {"gqa": {"heads": 2}, "normed": {"kind": "gqa", "heads": 2, "qk_norm": True}}
    model = every_seam.config(layers=2, pattern=["gqa", "normed"], mixers=mixers)
    config = RunConfig(model=model, optimizer={"kind": "muon_clip", "threshold": 10})
    logits = {f"spans.0.layers.{n}.mixer": np.array([[5, 20 + n]]) for n in range(2)}
    reported = {f"{path}.max_logit": Stat(x, "max") for path, x in logits.items()}
    for frozen, expected in [((), 1), ([f"{SPAN}.mixer.{name}" for name in "qk"], 0)]:
        step = TrainStep(config, LanguageModel.outline(model), frozen=frozen)
        row = diagnostics.summarise(StepMetrics(1.0, {}, reported), config, step.clipped)
        assert (row["clipped_heads"], row["max_logit"]) == (expected, 21)
    assert row.keys() == {"loss", "grad_norm", "max_logit", "clipped_heads", "layer_grad_norms"}


def test_a_term_named_aux_loss_joins_the_loss_once():
    def loss(model, batch):
        return jnp.zeros(()), {"loss.aux_loss": Stat(8 * model.final_norm[...].sum(), "loss")}

    config = RunConfig(model=every_seam.config(layers=1), optimizer="adamw")
    model, batch = LanguageModel.create(config.model), Batch(*np.ones((5, 1, 2, 4), np.int32))
    with jax.set_mesh(sharding.single_device()):
        trainable = {"final_norm": model.final_norm[...]}
        step = TrainStep(config, model, loss, params.arrays(model).keys() - trainable.keys())
        _, metrics = step.jitted(step.initial_state(params.arrays(model)), batch, 0.0)
    np.testing.assert_allclose(metrics.grad_squares["final_norm"], 1)


class ProbingConfig(every_seam.AheadConfig):
    kind: str = "probing"

    def build(self, width, norm_eps, init):
        return Probing(width, init)


class Probing(every_seam.Ahead):
    def __call__(self, output, targets, weights, table):
        summed, own = super().__call__(output, targets, weights, table)
        own["tenth"] = Stat(0.1 * summed, "loss")
        own["targets"] = Stat(weights > 0, "sum", probe=True)
        own["<b>$\\x$ é"] = Stat(jnp.nan, "max")
        return 2 * summed, own


@pytest.mark.slow
def test_the_stats_of_every_part_reach_the_logs_and_the_report(config, tmp_path):
    pytest.importorskip("tensorboardX")
    model = every_seam.config(layers=3, loss="probing", scan=True, remat="none", init_std=0.1)
    settings = {"train": {"steps": 4, "eval_every": 2, "microbatches": 2}, "optimizer": "adamw"}
    config = config.model_copy(update={"model": model}).override(settings)
    record = train(config.override({"train.trackers": ["tensorboard"]}), tmp_path)
    folder = RunFolder(tmp_path)
    (*_, row, evaluation), stored = folder.metrics(), folder.diagnostics()

    first, *later = row["by_layer/mixer/gap"]
    assert first is None and row["mixer/gap"] == pytest.approx(np.mean(later), rel=1e-3)
    assert (row["norm/depth"], row["by_layer/norm/depth"]) == (3, [0, 1, 2])
    assert row["loss/tenth"] == pytest.approx(row["loss"] / 20, rel=1e-5)
    assert row["embedding/size"] > 0 and row["loss/ahead"] > 1 and "loss/targets" not in row
    assert evaluation.keys() == {"step", "eval_loss", "bits_per_byte", "loss/targets"}

    corpus = open_corpus(config.data)
    batches = corpus.eval_batches(batch_size=2, seq_len=32, max_tokens=256)
    plain = evaluate(folder.model(), batches, corpus.token_bytes)
    assert record.loss == pytest.approx(plain.loss, rel=1e-6)
    assert evaluation["loss/targets"] == plain.tokens
    assert stored["loss"]["tenth"] == pytest.approx(plain.loss / 10, rel=1e-5)
    assert [each["norm/depth"] for each in stored["sublayers"]] == [0, 0, 1, 1, 2, 2]
    assert stored["output"]["norm/depth"] == 3 and stored["embedding"]["size"] > 0
    assert "gap" not in stored["sublayers"][0] and "stream_size" in stored["sublayers"][0]

    events = next(tmp_path.glob("tensorboard/events*")).read_bytes()
    assert b"mixer/gap" in events and b"loss/targets" in events
    files = {file.name for file in build_report(tmp_path).files}
    assert {"stat_mixer_gap.svg", "depth_mixer_gap.pdf", "stat_loss_targets.svg"} <= files
