"""Play every trained model on the held-out tasks. Usage: python measure.py SEED. It resumes."""

import asyncio
import csv
import dataclasses
import functools
import json
import sys
from pathlib import Path

from kimijax.config.base import Raw
from kimijax.rollouts import Group, RolloutManager
from kimijax.storage.files import write_atomic
from kimijax.swarm import Ledger
from kimijax.swarm.evaluation import held_out_first, load_evaluation
from kimijax.swarm.players import Checkpoint

HERE, OUT = Path(__file__).parent, Path("runs/parl")
# The searches and budgets at which each model plays. The teacher alone takes 10 steps for 9 cities.
BOTH = [("wide", 6), ("chain", 6)]
PLAYS = {
    "sft": BOTH,
    "parl": [*BOTH, ("wide", 7)],
    "single": BOTH,
    "discard": BOTH,
    "single_10": [("wide", 10)],
    "discard_10": [("wide", 10)],
    "no_parallel": [("wide", 6)],
    "no_finish": [("wide", 6)],
    "outcome_only": [("wide", 6)],
    "chain": [("chain", 6)],
}


@functools.cache
def player(arm: str, seed: int) -> Checkpoint:
    with (OUT / "study" / "results.csv").open() as file:
        runs = {(r["arm"], int(r["seed"])): OUT / "study" / r["run"] for r in csv.DictReader(file)}
    run = OUT / f"sft-{seed}" if arm == "sft" else runs[arm, seed]
    checkpoint = Checkpoint(path=str(run), max_length=512, slots=32)
    checkpoint.policy.engine.warm_up()
    return checkpoint


def play(seed: int, arm: str, search: str, budget: int) -> list[Raw]:
    config = load_evaluation(str(HERE / f"{search}.yaml"), {"swarm.critical_steps": budget})
    swarm = config.swarm
    tasks = held_out_first(list(swarm.tasks()), config.tasks)
    if arm.startswith(("single", "discard")):
        agent = swarm.alone(discard=arm.startswith("discard"))
    else:
        subagents = swarm.subagents.model_copy(update={"model": player("sft", seed)})
        agent = swarm.model_copy(update={"subagents": subagents})
    groups = [Group.of(agent, task, seed=number) for number, task in enumerate(tasks)]
    asyncio.run(RolloutManager(player(arm, seed).policy, concurrency=64).run(groups))
    return [
        {"items": len(e.task["answer"]), "f1": e.reward, **dataclasses.asdict(Ledger.of(e))}
        for group in groups
        for e in group.episodes
    ]


def file_of(seed: int, arm: str, search: str, budget: int) -> Path:
    return OUT / "plays" / f"{arm}-{search}-{budget}-seed-{seed}.json"


if __name__ == "__main__":
    (OUT / "plays").mkdir(exist_ok=True)
    for arm, plays in PLAYS.items():
        for search, budget in plays:
            if not (file := file_of(int(sys.argv[1]), arm, search, budget)).exists():
                write_atomic(file, json.dumps(play(int(sys.argv[1]), arm, search, budget)))
