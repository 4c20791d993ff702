import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax.config.loading import read_config
from kimijax.errors import UserError
from kimijax.sweeps import Study, is_study, load_study, plan_study
from kimijax.sweeps.arms import expand_arms
from kimijax.sweeps.fairness import config_differences
from kimijax.sweeps.grid import Design
from kimijax.sweeps.state import StudyState
from kimijax.train import plan
from tests.models import every_seam

WIDE_MLP = {"arms.wide.model.mlp.hidden": 400}


def test_studies_are_told_from_runs():
    assert is_study(read_config("smoke"))
    assert not is_study(read_config("tiny"))
    with pytest.raises(UserError, match="kimijax train"):
        load_study("tiny")


def test_arms_are_matched_in_flops(lab):
    design = Design(lab.study(**WIDE_MLP))
    for rung in design.rungs:
        baseline, wide = (plan(design.points[arm, rung].config) for arm in ("adamw", "wide"))
        assert baseline.tokens == pytest.approx(20 * baseline.params_active, abs=16)
        assert wide.tokens < 0.7 * baseline.tokens
        assert abs(wide.flops - baseline.flops) <= 16 * wide.flops_per_token


def test_differences_include_the_settings_that_a_dump_omits_at_their_default(lab):
    arms = {
        "uncapped": {"model.head.soft_cap": None},
        "z_loss": {"model.loss.z_loss": 0.1},
        "norm": {"model.norm": every_seam.DepthNormConfig().kind},
        "qk_norm": {"model.mixers.gqa.qk_norm": True},
    }
    changes = {f"arms.{name}": overrides for name, overrides in arms.items()}
    found = config_differences(Design(lab.study(**changes, **{"base.model.head.soft_cap": 30})))
    assert [found[name] for name in arms] == [
        {"model.head.soft_cap": {"baseline": 30, "arm": None}},
        {"model.loss.z_loss": {"baseline": 0, "arm": 0.1}},
        {"model.norm.kind": {"baseline": "rms", "arm": "seam_norm"}},
        {"model.mixers.gqa.qk_norm": {"baseline": False, "arm": True}},
    ]


def test_an_arms_sizes_scale_with_the_width(lab):
    design = Design(lab.study(rungs=[{"width": 64, "layers": 3, "name": "big"}, 16], **WIDE_MLP))
    assert design.rungs == ["16x2", "big"]
    assert [design.points["wide", rung].config.model.mlp.hidden for rung in design.rungs] == [
        200,
        800,
    ]


def test_explicit_rungs(lab):
    rungs = [
        {"tokens": 3200, "seeds": 3},
        {"model.layers": 3, "train.batch_size": 4, "tokens": 6400},
    ]
    points = [Design(lab.study(rungs=rungs)).points["muon", name] for name in ("32x2", "32x3")]
    assert [(point.config.train.steps, point.seeds) for point in points] == [
        (100, (0, 1, 2)),
        (100, (0,)),
    ]


def test_warm_up_grows_with_the_rung_unless_it_is_stated(lab):
    for point in Design(lab.study(tokens_per_param=[20, 40])).points.values():
        steps = point.steps["20 tokens/param"]
        assert point.config.optimizer.schedule.warmup_steps == round(0.05 * steps)
    stated = Design(lab.study(**{"base.optimizer.schedule": {"kind": "wsd", "warmup_steps": 7}}))
    assert {point.config.optimizer.schedule.warmup_steps for point in stated.points.values()} == {7}


def test_run_keys_apply_to_every_run(lab):
    settings = {"train.steps": 5, "optimizer.kind": "muon_clip", "seed": 3, "rungs.0.layers": 3}
    design = Design(lab.study(tokens_per_param=[20, 40], **settings))
    assert "16x3" in design.rungs
    for point in design.points.values():
        assert list(point.steps.values()) == [5]
        assert (point.config.optimizer.kind, point.seeds) == ("muon_clip", (3,))


def test_a_study_extends_another_and_finds_its_base_beside_it(lab, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/run.yaml").write_text("extends: tiny\ntrain: {seq_len: 48}")
    (tmp_path / "deep/one.yaml").write_text("base: run.yaml\nrungs: [32]\narms: {a: }")
    (tmp_path / "deep/two.yaml").write_text(
        "extends: one.yaml\nbase: {train.batch_size: 3, init: w}"
    )
    study = load_study(tmp_path / "deep/two.yaml")
    train = Design(study).points["a", "32x4"].config.train
    assert (study.name, train.seq_len, train.batch_size) == ("two", 48, 3)
    assert study.base["init"] == str(tmp_path / "deep/w")


@given(st.integers(1, 6))
def test_changes_give_each_combination_once(count):
    changes = {f"c{index}": {"optimizer.lr": index + 1} for index in range(count)}
    arms = expand_arms(Study(name="s", rungs=[16], changes=changes))
    everything = frozenset(changes)
    alone = {frozenset([name]) for name in changes}
    expected = {frozenset(), everything, *alone, *(everything - one for one in alone)}
    assert len(arms) == len(expected)
    assert {arm.changes for arm in arms} == expected
    assert (arms[0].name, arms[0].changes) == ("baseline", frozenset())


def test_a_grid_crosses_every_arm(lab):
    grid = {"optimizer.weight_decay": [0.1, 0.3], "model.pattern": [["gqa"]]}
    rates = {"adamw weight_decay=0.3 pattern=gqa": {"lr": 0.02}}
    study = lab.study(grid=grid, rungs=[16], baseline="muon", rates=rates)
    design = Design(study)
    assert design.baseline == "muon weight_decay=0.1 pattern=gqa"
    assert list(study.rates) == list(rates)
    optimizers = {
        (c.config.optimizer.kind, c.config.optimizer.weight_decay) for c in design.points.values()
    }
    assert optimizers == {("adamw", 0.1), ("adamw", 0.3), ("muon", 0.1), ("muon", 0.3)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.004, 0.02]),
        ({"rates.muon": False}, [0.004, 0.004]),
        ({"arms.muon": False}, [0.004]),
        ({"optimizer.lr": 0.5}, [0.5, 0.5]),
        ({"grid.optimizer.weight_decay": [0, 0.3]}, [0.004, 0.004, 0.02, 0.02]),
        ({"grid.optimizer.lr": [0.1, 0.2]}, [0.1, 0.2, 0.1, 0.2]),
    ],
)
def test_given_rates_follow_their_arm(lab, settings, expected):
    study = lab.study(**{"rungs": [16], "rates": {"muon": 0.02}, **settings})
    assert [run.lr for run in StudyState(Design(study), lab.out).runs] == expected


PLUGIN = """
from kimijax.layers import MixerConfig

class Renamed(MixerConfig.kinds["gqa"]):
    kind: str = "renamed_gqa"
"""


def test_a_plugin_redoes_only_the_runs_that_use_it(lab, tmp_path):
    plugin = tmp_path / "mixer.py"
    plugin.write_text(PLUGIN)
    mixer = {"kind": "renamed_gqa", "heads": 2, "head_dim": 8}
    grown = {"plugins": [str(plugin)], "arms.own.model.mixers.gqa": mixer, "rungs": [16]}
    lab.run(rungs=[16])
    for source in (PLUGIN, PLUGIN + "# edited"):
        plugin.write_text(source)
        lab.run(**grown)
        assert [config.model.mixers["gqa"].kind for config in lab.started] == ["renamed_gqa"]
    lab.run(**grown)
    assert not lab.started


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rung": [16]}, "'rung'.*'rungs'"),
        ({"arms.muon.optimiser.lr": 1}, "arms.muon: .*'optimiser'.*'optimizer'"),
        ({"arms.k2.5": {}}, "arms.k2: .*'5'.* _ "),
        ({"arms.muon.seed": 1}, "arms.muon: `seed`.*`seeds`"),
        ({"arms.muon.model.width": 8}, "arm muon, rungs.0: .*model.width"),
        ({"arms.muon.train.steps": 8}, "arm muon, .*train.steps"),
        ({"baseline": "adam"}, "baseline: .*'adam'.*'adamw'"),
        ({"rates.moun": 0.1}, "rates: .*'moun'"),
        ({"rates.muon": {"lr": 0.1, "exponent": -0.3}}, "rates.muon: .*`params`"),
        ({"rates.muon": 0.1, "arms.muon.optimizer.lr": 0.2}, "arm muon: `rates` and optimizer.lr"),
        ({"base": "tyny"}, "base: tyny .*'tiny'"),
        ({"rungs": []}, "rungs: .*at least 1"),
        ({"rungs": [16, 16]}, "rungs.0 and rungs.1"),
        ({"rungs": [0]}, "rungs.0.width"),
        ({"seeds": [1, 1]}, r"seeds: .*\[1, 1\]"),
        ({"seeds": 0}, r"seeds: .*\[\]"),
        ({"tokens_per_param": [20, 20.0001]}, "'20 tokens/param'.*'20.0001 tokens/param'"),
        ({"tuning.rates": [0.01]}, "tuning: .* two rates"),
        ({"tuning.rates": [0.01, 0.02], "optimizer.lr": 0.1}, "optimizer.lr .*`tuning`"),
        ({"tuning.rungs": 1}, r"tuning: .*rates.*\[0"),
        ({"tuning.batch_sizes": [2, 3], "train.microbatches": 2}, "batch_size.*microbatches"),
        ({"tuning.batch_sizes": [2, 10**5]}, "100000 .* 1 steps"),
        ({"tuning": {"rates": [0.01, 0.02], "rungs": [16]}}, r"tuning.rungs: .*\[16\]"),
        ({"rates.muon": {"lr": 0.1, "params": 52, "exponent": 27}}, "exponent"),
        ({"model.mup_base_width": True}, "mup_base_width"),
        ({"metric": "wiki"}, "metric: .*'wiki'"),
        ({"metric": "loss", "arms.muon.data.tokenizer": "bpe:260"}, "metric: loss .*bits_per_byte"),
        ({"hold_out": True, "rungs": [16, 32]}, "hold_out .* rungs"),
        ({"hold_out": True, "flops": [1e11]}, "hold_out: .*IsoFLOP"),
        ({"grid": {"optimizer.lr": 0.1}}, "grid: optimizer.lr"),
        ({"changes": {"muon": {"optimizer.kind": "muon"}}}, "arms: .*'muon'"),
        ({"train.stepz": 5}, "train.stepz: "),
    ],
)
def test_mistakes_are_named(lab, settings, message):
    with pytest.raises(UserError, match=message):
        plan_study(lab.study(**settings), lab.out)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, set()),
        ({"rates": None}, {"unequal_tuning"}),
        ({"rates": None, "arms.muon.optimizer.lr": 0.03}, set()),
        ({"train.steps": 50, "arms.muon.model.mlp.hidden": 400}, {"unmatched_flops"}),
        ({"tokens_per_param": 500}, {"repeated_data"}),
        ({"arms.muon.optimizer.schedule.cooldown": 0}, {"uncooled"}),
        ({"arms.muon.train.seq_len": 32}, {"different_data"}),
        ({"arms.muon.data.held_out": 0.1}, set()),
        ({"arms.muon.data.tokenizer": "bpe:260"}, {"different_data"}),
        ({"arms.muon.seeds": [5]}, {"unpaired_seeds"}),
    ],
)
def test_the_fairness_check(lab, settings, expected):
    study = lab.study(**{"rungs": [16], "rates": {"adamw": 0.01, "muon": 0.02}, **settings})
    assert {finding.kind for finding in plan_study(study, lab.out).findings} == expected
