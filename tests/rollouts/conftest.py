import asyncio
import json

import pytest

from kimijax.data import load_tokenizer
from kimijax.data.chat import Chat
from kimijax.rollouts import RolloutManager, ScriptedPolicy

CHAT = Chat(load_tokenizer("bytes+chat"))


def calling(*calls):
    """A reply with a call for each (name, arguments)."""
    functions = [
        {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)}
        for name, given in calls
    ]
    return {"reasoning_content": "Hm é.", "tool_calls": [{"function": f} for f in functions]}


def play(groups, policy, *, others=None, concurrency=1000, **options):
    """Runs the groups with a policy or a script, and checks that nothing is left running."""
    policy = policy if hasattr(policy, "reply") else ScriptedPolicy(policy, CHAT)

    async def main():
        try:
            await RolloutManager(policy, others, concurrency=concurrency).run(groups, **options)
        finally:
            assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())
    return [episode for group in groups for episode in group.episodes]


@pytest.fixture(scope="session")
def chat():
    return CHAT
