"""A scripted teacher that plays the GeoNames searches, and writes its episodes as data for SFT.

It sees only what a model would see, under the same limits, so a model can learn all that it does.
"""

import asyncio
import dataclasses
import itertools
import json
import logging
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from kimijax.config.base import Raw
from kimijax.data.chat import Message
from kimijax.data.chat.conversations import SPLIT_BY
from kimijax.errors import UserError
from kimijax.rollouts import Episode, Group, RolloutManager
from kimijax.rollouts.policies.base import Dialogue, Reply, Sampling
from kimijax.storage.files import atomic_folder
from kimijax.swarm.agent import LAST_STEP, Agent, Swarm
from kimijax.swarm.geonames import Wide, question, read_question

logger = logging.getLogger(__name__)

_NAME, _BRIEF = "a", "Find."


@dataclasses.dataclass(frozen=True)
class Teacher:
    calls: int  # how many documents it reads in a step
    delegation: float = 0.0  # the share of tasks that it delegates
    most: int = 1  # the most subagents that it starts
    notes: bool = False  # whether it repeats its findings at every step, as discard-all needs

    async def reply(self, dialogue: Dialogue, sampling: Sampling) -> Reply:
        messages = dialogue.messages
        prompt = next(message["content"] for message in messages if message["role"] == "user")
        path, names = read_question(prompt)
        is_orchestrator = not messages[0]["content"].startswith(_BRIEF)
        rng = random.Random(sampling.seed)
        if is_orchestrator and messages[-1]["role"] == "user" and rng.random() < self.delegation:
            text, calls = "", self._delegate(path, names, self.subagents(names, rng))
        else:
            text, calls = self._look_up(messages, path, names)
        latest = messages[-1].get("tool_call_id")
        count = int(latest.rpartition(":")[2]) + 1 if latest else 0
        written = [
            {
                "id": f"functions.{name}:{count + index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for index, (name, arguments) in enumerate(calls)
        ]
        message: Message = {"role": "assistant", "content": text}
        return Reply(message | {"tool_calls": written} if calls else message, "stop", 0)

    def subagents(self, names: list[str], rng: random.Random) -> int:
        """Choose too few at times, which leaves RL something to improve."""
        enough = min(self.most, math.ceil(len(names) / self.calls))
        return rng.choice([enough, rng.randint(1, enough)])

    def _delegate(self, path: list[str], names: list[str], count: int) -> list[tuple[str, Raw]]:
        """Give each subagent as many names as it can read at once, and the last one the rest."""
        cuts = [*range(0, count * self.calls, self.calls), len(names)]
        prompts = [question(path, names[start:end]) for start, end in itertools.pairwise(cuts)]
        tasks = [("assign_task", {"agent": _NAME, "prompt": prompt}) for prompt in prompts]
        return [("create_subagent", {"name": _NAME, "system_prompt": _BRIEF}), *tasks]

    def _look_up(
        self, messages: Sequence[Message], path: list[str], names: list[str]
    ) -> tuple[str, list[tuple[str, Raw]]]:
        trails = _trails(messages, path, names)
        answers = [f"{trail[0]}: {trail[-1]}" for trail in trails if len(trail) > len(path)]
        unfinished = [trail for trail in trails if len(trail) <= len(path)]
        if not unfinished or messages[-1]["content"].endswith(LAST_STEP):
            return "\n".join(answers), []
        titles = list(dict.fromkeys(trail[-1] for trail in unfinished))[: self.calls]
        notes = answers + [" > ".join(trail) for trail in unfinished if len(trail) > 1]
        return "\n".join(notes * self.notes), [("read", {"title": title}) for title in titles]


def _trails(messages: Sequence[Message], path: list[str], names: list[str]) -> list[list[str]]:
    """Follow each name as far as the notes, subagents' answers and pages in view allow."""
    trails, pages = {name: [name] for name in names}, {}
    calls: dict[str | None, dict[str, str]] = {}
    for message in messages:
        calls |= {call["id"]: call["function"] for call in message.get("tool_calls", ())}
        call, lines = calls.get(message.get("tool_call_id"), {}), message["content"].split("\n")
        pairs = dict(line.split(": ", 1) for line in lines if ": " in line)
        if call.get("name") == "read":
            pages[json.loads(call["arguments"])["title"]] = pairs
        elif message["role"] == "assistant" or call:
            trails |= {line.split(" > ")[0]: line.split(" > ") for line in lines if " > " in line}
            trails |= {name: [name] * len(path) + [end] for name, end in pairs.items()}
    for trail in trails.values():
        while len(trail) <= len(path) and trail[-1] in pages:
            trail.append(pages[trail[-1]][path[len(trail) - 1]])
    return [trails[name] for name in names]


def teach(swarm: Swarm, out: Path, *, delegation: float) -> dict[str, int]:
    """Write a file for each role, from all tasks. Return how many conversations each has."""
    if not isinstance(swarm.search, Wide):
        raise UserError("The teacher knows only GeoNames. Set swarm.search to wide or chain.")
    swarm = swarm.override({"subagents.model": None, "system": None})
    calls, most = swarm.calls, min(swarm.calls, swarm.subagents.concurrency)
    roles = {
        "orchestrator": (swarm, Teacher(calls, delegation, most)),
        "subagent": (swarm, Teacher(calls, 1.0, most)),
        "single": (swarm.alone(discard=False), Teacher(calls)),
        "discard": (swarm.alone(discard=True), Teacher(calls, notes=True)),
    }
    with atomic_folder(out) as folder:
        counts = {}
        for role, (agent, teacher) in roles.items():
            logger.info("Playing the teacher: %s", role)
            # A subagent sees part of its parent's task, so they are held out together.
            lines = [
                json.dumps(record | {SPLIT_BY: parent.task["prompt"]}) + "\n"
                for parent in _played(agent, teacher)
                for episode in (parent.children if role == "subagent" else [parent])
                for record in _conversations(episode)
            ]
            (folder / f"{role}.jsonl").write_text("".join(lines))
            counts[role] = len(lines)
    return counts


def _played(agent: Agent, teacher: Teacher) -> list[Episode]:
    groups = [Group.of(agent, task, seed=seed) for seed, task in enumerate(agent.tasks())]
    asyncio.run(RolloutManager(teacher, concurrency=1).run(groups))
    return [group.episodes[0] for group in groups]


def _conversations(episode: Episode) -> Iterator[Raw]:
    """Yield one for each context. The reply that a context inherits gets no second loss."""
    for number, context in enumerate([*episode.earlier, episode.dialogue]):
        messages = list(context.messages)
        if number:
            messages[episode.given] = messages[episode.given] | {"weight": 0}
        yield {"messages": messages, "tools": list(context.tools), "thinking": context.thinking}
