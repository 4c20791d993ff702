"""The papers' ladders, against the sizes that the papers print."""

from pathlib import Path

import pytest

from kimijax.sweeps import load_study, plan_study

CONFIGS = Path(__file__).parents[2] / "configs"
VOCABULARY = 163_840


@pytest.mark.parametrize(
    ("paper", "arms"), [("moonlight", 2), ("kimi-linear", 2), ("attention-residuals", 3)]
)
def test_a_papers_ladder_has_its_sizes_and_a_price(paper, arms, study_file, tmp_path):
    text = {"data.sources": [str(study_file.with_name("text.jsonl"))]}
    study = load_study(CONFIGS / f"papers/{paper}.yaml", text)
    plan = plan_study(study, tmp_path)
    assert plan.runs == 5 * arms
    assert plan.flops == pytest.approx(arms * sum(rung.flops for rung in plan.rungs), rel=1e-3)
    for stated, rung in zip(study.rungs, plan.rungs, strict=True):
        embeddings = 2 * VOCABULARY * stated.overrides["model"]["width"]
        published = 1e6 * int(rung.rung.removesuffix("M"))
        assert rung.params_active - embeddings == pytest.approx(published, rel=0.02)
        assert rung.tokens == pytest.approx(stated.tokens[0], rel=1e-3)
