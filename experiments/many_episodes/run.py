"""Memory and time of the rollout manager with very many scripted episodes under way at once."""

import argparse
import asyncio
import resource
import subprocess
import sys
import time

from kimijax.data.chat import Message
from kimijax.rollouts import Environment, Episode, Group, RolloutManager, ScriptedPolicy
from kimijax.rollouts.policies.base import Dialogue

GROUP = 10


class Doubling(Environment):
    kind: str = "doubling"

    def tools(self) -> list:
        return [self.double]

    async def double(self, episode: Episode, number: int) -> int:
        """Twice a number."""
        episode.state["asked"] = number
        await asyncio.sleep(0)
        return 2 * number


class Script:
    """Holds each episode's last reply until every episode has come that far."""

    def __init__(self, count: int) -> None:
        self._missing, self._waiting = count, []

    async def __call__(self, dialogue: Dialogue) -> Message:
        said = dialogue.messages[-1]["content"]
        if len(dialogue.messages) == 1:
            function = {"name": "double", "arguments": {"number": int(said.split()[-1])}}
            return {"reasoning_content": "Use the tool.", "tool_calls": [{"function": function}]}
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._missing -= 1
        if not self._missing:
            for waiting in self._waiting:
                waiting.set_result(None)
        await turn
        return {"content": said}


def measure(count: int) -> None:
    environment = Doubling(judges=["exact"])
    tasks = ({"prompt": f"Double {n}", "answer": 2 * n} for n in range(count // GROUP))
    manager = RolloutManager(ScriptedPolicy(Script(count)), concurrency=count)
    start = time.process_time()
    groups = [Group.of(environment, task, GROUP) for task in tasks]
    asyncio.run(manager.run(groups))
    seconds = time.process_time() - start
    episodes = [episode for group in groups for episode in group.episodes]
    if any(episode.reward != 1 for episode in episodes):
        sys.exit("Not every episode ended with the right answer.")
    tokens = sum(len(episode.dialogue.ids) for episode in episodes) / count
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 10**6
    cells = f"{tokens:.0f} | {megabytes:,.0f} MB | {seconds:.1f} | {1000 * seconds / count:.2f}"
    print(f"| {count:,} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    parser.add_argument("--here", action="store_true", help="measure one count in this process")
    arguments = parser.parse_args()
    if any(count < GROUP or count % GROUP for count in arguments.counts):
        parser.error(f"give multiples of {GROUP}")
    if arguments.here:
        measure(arguments.counts[0])
        return
    print("| Episodes | Tokens each | Peak memory | CPU seconds | CPU ms an episode |")
    print("|---|---|---|---|---|", flush=True)
    for count in arguments.counts:
        subprocess.run([sys.executable, __file__, "--here", str(count)], check=True)


if __name__ == "__main__":
    main()
