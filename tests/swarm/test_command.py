"""`kimijax swarm`, with both roles at an endpoint, and a stage of PARL with a frozen checkpoint."""

import json
import re

import pytest
from typer.testing import CliRunner

from kimijax.cli import app
from kimijax.errors import UserError
from kimijax.rollouts import load_groups
from tests.rollouts.conftest import calling
from tests.serve.conftest import CHAT, ScriptedEngine, serving


def hosted_model(prompt):
    text = CHAT.tokenizer.decode(prompt)
    if "Return of" in text:
        reply = {"content": "Ada" if "Ada" in text else "Who knows"}
    elif "assign_task" in text:
        task = "assign_task", {"agent": "<b>", "prompt": "<script>keeper"}
        reply = calling(("create_subagent", {"name": "<b>", "system_prompt": "Look."}), task, task)
    else:
        reply = calling(("search", {"query": "lighthouse"}))
    return CHAT.reply({"role": "assistant", **reply})


def test_a_question_about_a_folder(documents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_KEY", key := "key-0123456789")
    (tmp_path / "questions.jsonl").write_text(
        '{"prompt": "Who keeps it?", "answer": "ada"}\r\n\r\n'
    )
    engine = ScriptedEngine()
    engine.script = hosted_model
    with serving(engine, key=key, max_length=4000) as client:
        common = f"swarm --data documents --url {client.base_url} --model m --json".split()

        def run(flags):
            result = CliRunner().invoke(app, common + flags.split(), catch_exceptions=False)
            return json.loads(result.stdout)

        with pytest.raises(UserError, match="key_variable"):
            run("--question Who?")
        alone = run("--key-variable MY_KEY --question Who?")
        scored = run("--key-variable MY_KEY --questions questions.jsonl --subagent small")
        with pytest.raises(UserError, match=r"runs/swarm.*--out"):
            run("--key-variable MY_KEY --question Who? --out runs/swarm")

    assert (alone["answers"], list(alone["arms"]), alone["out"]) == (
        ["Ada"],
        ["swarm"],
        "runs/swarm",
    )
    steps = {
        arm: (m["score"], m["critical_steps"], m["total_steps"])
        for arm, m in scored["arms"].items()
    }
    assert steps == {"swarm": (1, 4, 6), "single": (1, 2, 2), "discard": (1, 2, 2)}
    assert len(load_groups("runs/swarm-2/episodes/swarm.json")[0].episodes[0].children) == 2
    page = (tmp_path / scored["report"]).read_text()
    assert "<script>" not in page and "&lt;script&gt;keeper" in page
    assert "".join(re.findall(r"grid-column: (\d)\"", page)) == "14" + "23" * 2 + "12" * 2
    assert not any(key in file.read_text() for file in tmp_path.glob("runs/**/*.*"))
