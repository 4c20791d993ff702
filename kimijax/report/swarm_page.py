"""The page of a swarm's evaluation: both ledgers, and episodes as timelines."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kimijax.config.base import Raw
from kimijax.data.chat import Message
from kimijax.display.formatting import shortened
from kimijax.report.html import render
from kimijax.rollouts import Episode
from kimijax.storage.files import write_atomic
from kimijax.swarm import ledger
from kimijax.swarm.evaluation import is_scored, means

_TASKS = 20
_LABELS = {
    "score": "Score",
    "score_error": "Its standard error",
    "success": "Share fully right",
    "failed": "Share of episodes that failed",
    "critical_steps": "Critical steps",
    "seconds": "Wall time, seconds",
    "total_steps": "Total steps",
    "tokens": "Sampled tokens",
    "tool_calls": "Tool calls",
    "subagents": "Subagents",
    "failed_subagents": "Failed subagents",
    "failed_steps": "Steps of failed subagents",
    "failed_calls": "Failed calls",
    "repeated_calls": "Repeated calls",
}


def table(played: Mapping[str, Sequence[Episode]]) -> list[list[str]]:
    """Return a header, and a row for each mean that any arm has."""
    arms = [means(episodes) for episodes in played.values()]
    rows = [
        [label, *(f"{arm[key]:,.2f}" for arm in arms)]
        for key, label in _LABELS.items()
        if arms[0][key] is not None
    ]
    return [["Mean of an episode", *played], *rows]


def write(played: Mapping[str, Sequence[Episode]], out: Path) -> Path:
    by_task = list(zip(*played.values(), strict=True))
    tasks = [_task(dict(zip(played, episodes, strict=True))) for episodes in by_task[:_TASKS]]
    values = {"name": out.resolve().name, "table": table(played), "count": len(by_task)}
    write_atomic(path := out / "report.html", render("swarm.html", tasks=tasks, **values))
    return path


def _task(by_arm: Mapping[str, Episode]) -> Raw:
    arms = [
        {
            "name": arm,
            "ledger": ledger.Ledger.of(episode),
            "score": episode.reward if is_scored(episode.task) else None,
            "answer": episode.answer,
            "lanes": list(_lanes(episode, "orchestrator" if arm == "swarm" else "agent", 0)),
        }
        for arm, episode in by_arm.items()
    ]
    width = max(1, *map(ledger.critical_steps, by_arm.values()))
    return {"prompt": by_arm["swarm"].task["prompt"], "width": width, "arms": arms}


def _lanes(episode: Episode, name: str, start: int) -> Iterator[Raw]:
    """Yield a lane for each agent. Each step has a place, from 0, among the critical steps."""
    messages, waits = ledger.history(episode), ledger.waits(episode)
    replies = [_as_text(message) for message in messages if message["role"] == "assistant"]
    places = [
        start + step + sum(wait for after, wait in waits.items() if after <= step)
        for step in range(ledger.own_steps(episode))
    ]
    yield {
        "name": name,
        "steps": list(zip(places, [*replies, ""], strict=False)),
        "outcome": f"{episode.error or episode.status}, {episode.state.get('seconds', 0):.1f} s",
        "is_sound": ledger.has_answer(episode),
        "messages": [(message["role"], _as_text(message)) for message in messages],
    }
    for child in episode.children:
        after = places[(child.parent_turn or 1) - 1]
        yield from _lanes(child, child.task.get("agent", "subagent"), after + 1)


def _as_text(message: Message) -> str:
    calls = (call["function"] for call in message.get("tool_calls", ()))
    parts = [message.get("reasoning_content"), str(message["content"])]
    parts += [f"{call['name']}({call['arguments']})" for call in calls]
    return shortened("\n".join(filter(None, parts)))
