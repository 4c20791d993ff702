"""Write the demonstrations and the tokenizer that study.yaml trains on, into runs/tool_use/data."""

import asyncio
import json
import random
import re
from pathlib import Path

from trail import Trail

from kimijax.data import load_tokenizer
from kimijax.data.chat import Chat
from kimijax.data.tokenizer.loading import train_bpe
from kimijax.rollouts import RolloutManager, ScriptedPolicy, Task
from kimijax.rollouts.policies.base import Dialogue
from kimijax.storage.files import atomic_folder

OUT = Path("runs/tool_use/data")
CHAT = Chat(load_tokenizer("bytes+chat"))
PATIENCE = 0.6
"""The chance of following each note. Otherwise the demonstrator, who knows the letter, says it."""


async def demonstration(trail: Trail, task: Task, rng: random.Random) -> dict:
    def script(dialogue: Dialogue) -> dict | str:
        note = re.search(r"try (\d)", dialogue.messages[-1]["content"])
        if note and rng.random() < PATIENCE:
            return {"tool_calls": [{"name": "look", "arguments": {"box": int(note[1])}}]}
        return task["letter"]

    episode = await RolloutManager(ScriptedPolicy(script, CHAT)).rollout(trail, task)
    assert episode.reward == 1
    return {"messages": episode.messages, "tools": trail.declarations}


async def main(folder: Path) -> None:
    trail, rng = Trail(trails=10_000), random.Random(0)
    chats = [await demonstration(trail, task, rng) for task in trail.tasks()]
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    # The template's own words are most of a row, so they get tokens: bytes take twice as many.
    texts = (CHAT.text(chat["messages"], chat["tools"]) for chat in chats[:1000])
    passages = tuple((part, False) for text in texts for part in re.split("<[|/a-z_]+>", text))
    train_bpe([(passages, 1.0)], 349).save(folder / "tokenizer")


if __name__ == "__main__" and not OUT.exists():
    with atomic_folder(OUT) as scratch:
        asyncio.run(main(scratch))
