"""Kimi K2.5's Agent Swarm: an orchestrator, frozen subagents, their ledgers, and PARL's reward."""

from kimijax.swarm import (
    geonames,  # noqa: F401 (they register their kinds)
    masked,  # noqa: F401 (they register their kinds)
    parl,  # noqa: F401 (they register their kinds)
)
from kimijax.swarm.agent import Agent
from kimijax.swarm.ledger import Ledger
from kimijax.swarm.orchestrator import Swarm
from kimijax.swarm.search import Search

__all__ = ["Agent", "Ledger", "Search", "Swarm"]
