"""Episodes of a policy in an environment, many at once. Only the decoding engine needs JAX."""

from kimijax.data.chat.images import image_part
from kimijax.rollouts import built_in  # noqa: F401 (they register their kinds)
from kimijax.rollouts.environment import Environment
from kimijax.rollouts.episode import Episode, Group, Task
from kimijax.rollouts.judge import Judge
from kimijax.rollouts.judges import (
    rubric,  # noqa: F401 (they register their kinds)
    verifiers,  # noqa: F401 (they register their kinds)
)
from kimijax.rollouts.manager import RolloutManager
from kimijax.rollouts.policies.base import Dialogue, Policy, Reply, Sampling, ScriptedPolicy
from kimijax.rollouts.policies.endpoint import Endpoint, EndpointPolicy
from kimijax.rollouts.policies.tokens import EnginePolicy
from kimijax.rollouts.storage import load_groups, save_groups
from kimijax.rollouts.tools.base import Tool, ToolError

__all__ = [
    "Dialogue",
    "Endpoint",
    "EndpointPolicy",
    "EnginePolicy",
    "Environment",
    "Episode",
    "Group",
    "Judge",
    "Policy",
    "Reply",
    "RolloutManager",
    "Sampling",
    "ScriptedPolicy",
    "Task",
    "Tool",
    "ToolError",
    "image_part",
    "load_groups",
    "save_groups",
]
