"""An agent that knows only OpenAI's API, as an environment. It has two tries at a sum."""

import openai

from kimijax.rollouts import Task
from kimijax.serve.agent import OutsideAgent

CLIENT = openai.OpenAI(api_key="none", base_url="http://127.0.0.1", timeout=None)


class TwoTries(OutsideAgent):
    kind: str = "two_tries"

    def tasks(self) -> list[Task]:
        return [{"prompt": f"{a}+{b}", "sum": a + b} for a in range(20) for b in range(20)]

    def agent(self, task: Task, base_url: str) -> float:
        client = CLIENT.with_options(base_url=base_url)
        messages = [{"role": "user", "content": task["prompt"]}]
        for reward in (1.0, 0.6):
            reply = (
                client.chat.completions.create(model="any", messages=messages).choices[0].message
            )
            if reply.content == str(task["sum"]):
                return reward
            messages += [reply, {"role": "user", "content": "No."}]
        return 0.0
