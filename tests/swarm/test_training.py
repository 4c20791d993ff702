"""A stage of PARL in the one trainer, with a frozen checkpoint as the subagent."""

import json
from unittest import mock

import numpy as np
import pytest

from kimijax.rollouts import ScriptedPolicy
from kimijax.swarm.evaluation import evaluate, load_evaluation
from kimijax.swarm.ledger import Parl
from kimijax.train import RunFolder, load_run_config, train
from kimijax.train.objectives import rl as rl_objective
from tests.export import zoo
from tests.rollouts.conftest import CHAT, calling

MODEL = {"pattern": ["mla"], "layers": 1, "moe": None, "vocab_size": 273}


class Coin(ScriptedPolicy):
    """Stands for an orchestrator that has learnt the calls, and delegates half of the time."""

    def __init__(self):
        super().__init__(lambda dialogue: self._next, CHAT)

    async def sample(self, dialogue, sampling):
        create = "create_subagent", {"name": "a", "system_prompt": ""}
        task = "assign_task", {"agent": "a", "prompt": "Go"}
        delegates = dialogue.messages[-1]["role"] == "user" and sampling.seed % 2
        self._next = {"tool_calls": calling(create, task)["tool_calls"]} if delegates else "No"
        ids, _ = await super().sample(dialogue, sampling)
        return ids, [-np.log(273)] * len(ids)


@pytest.mark.slow
def test_a_stage_trains_the_orchestrator_while_a_checkpoint_plays_its_subagents(
    tmp_path, documents
):
    zoo.save_run(tmp_path / "frozen", config := zoo.model_config(MODEL), tokenizer="bytes+chat")
    prompts = "\n".join(json.dumps({"prompt": f"Q{n}", "answer": "Ada"}) for n in range(9))
    (questions := tmp_path / "questions.jsonl").write_text(prompts)
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(9999))))
    search = {"kind": "documents", "path": str(documents), "questions": str(questions)}
    swarm = {"kind": "swarm", "search": search, "terse": True, "thinking": False}
    swarm["subagents"] = {"model": {"path": str(tmp_path / "frozen"), "max_length": 96, "slots": 1}}
    rl = {"environments.s": swarm, "group": 4, "shaping": "parl", "eval_tasks": 1, "loss.tau": 0}
    settings = {
        "model": config.to_raw(),
        "optimizer.kind": "adamw",
        "data": {"sources": str(text), "tokenizer": "bytes+chat"},
        "train": {"batch_size": 8, "seq_len": 512, "eval_tokens": 4096, "log_every": 1},
        "stages.rl": {"steps": 2, "rl": rl},
    }
    (file := tmp_path / "run.yaml").write_text(json.dumps(settings))
    with (
        mock.patch.object(rl_objective, "EnginePolicy", return_value=Coin()),
        mock.patch.object(Parl, "apply", autospec=True, side_effect=Parl.apply) as shaped,
    ):
        train(load_run_config(file), tmp_path / "run")

    groups = [call.args[2] for call in shaped.call_args_list]
    assert [group.progress for group in groups] == [0, 0, 1, 1]
    children = [child for group in groups for e in group.episodes for child in e.children]
    assert children and all(child.tokens and min(child.dialogue.logprobs) < 0 for child in children)
    rows = [row for row in RunFolder(tmp_path / "run").metrics() if "reward" in row]
    assert {row["reward"] for row in rows} == {0}  # so that only PARL's terms can teach
    assert rows[0]["grad_norm"] > 0 == rows[-1]["grad_norm"]

    del swarm["kind"]
    config = load_evaluation(None, {"swarm": swarm, "model": swarm["subagents"]["model"]})
    played = evaluate(config, tmp_path / "played")
    assert all(episode.tokens for arm in ("swarm", "single") for episode in played[arm])
