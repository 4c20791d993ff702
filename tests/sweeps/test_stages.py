import pytest

from kimijax.sweeps import plan_study
from kimijax.train import plan

LATE = {"steps": 1, "train.seq_len": 64, "optimizer.schedule": {"warmup_steps": 0, "cooldown": 1}}
STAGED = {
    "base.optimizer.schedule.cooldown": 0,
    "base.stages": {"main": {"steps": 3}, "late": LATE},
    "arms": {"muon": False, "longer": {"stages.late.train.seq_len": 256}},
    "rungs": [32],
    "seeds": 2,
}


def test_arms_match_flops_stage_by_stage_and_share_their_first(lab):
    cost = plan_study(lab.study(**STAGED), lab.out)
    lab.run(**STAGED)
    by_arm = {(run.stages["late"].train["seq_len"], run.seed): run for run in lab.started}
    for seed in (0, 1):
        leader, follower = by_arm[64, seed], by_arm[256, seed]
        (first, late), (same, longer) = plan(leader).stages, plan(follower).stages
        assert first == same and longer.steps < late.steps / 4
        assert longer.flops == pytest.approx(late.flops, rel=0.01)
        assert leader.train.fork is None and follower.train.fork.step == first.steps
        assert f"seed{seed}" in follower.train.fork.run
    assert cost.flops_saved_by_trunks == pytest.approx(2 * first.flops)
    flops = sorted(float(row["flops"]) for row in lab.table())
    assert flops == pytest.approx(sorted(plan(run).flops for run in lab.started))
    kinds = {finding["kind"] for finding in lab.read("verdict.json")["fairness"]["findings"]}
    assert kinds - {"repeated_data"} == {"different_data"}
    lab.run(**STAGED)
    assert not lab.started


def test_an_arm_with_other_stages_is_matched_as_a_whole(lab):
    lab.run(**{"arms.muon.stages": STAGED["base.stages"], "rungs": [32]})
    plain, staged = sorted(map(plan, lab.started), key=lambda size: len(size.stages))
    assert staged.flops == pytest.approx(plain.flops, rel=0.01)
    assert staged.stages[0].steps == pytest.approx(3 * staged.stages[1].steps, abs=3)


def test_settings_for_the_whole_study_reach_every_stage(lab):
    lab.run(**STAGED, **{"train.steps": 8, "train.seq_len": 8})
    for size in map(plan, lab.started):
        assert [(stage.steps, stage.seq_len) for stage in size.stages] == [(6, 8), (2, 8)]
