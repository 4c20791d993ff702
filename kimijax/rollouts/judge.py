"""What turns a group's episodes into rewards."""

import abc
from collections.abc import Sequence
from typing import ClassVar

from kimijax.config.base import Component
from kimijax.rollouts.episode import Episode
from kimijax.rollouts.policies.base import Policy


class Judge(Component):
    """An episode's reward gains `weight` times its score."""

    weight: float = 1.0
    compares: ClassVar[bool] = False
    """Whether a score only ranks an episode within its group."""

    @abc.abstractmethod
    async def scores(self, episodes: Sequence[Episode], policy: Policy) -> Sequence[float]:
        """One for each of a group's episodes that did not fail. `policy` is what played them."""
