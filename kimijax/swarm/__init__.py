"""Kimi K2.5's Agent Swarm: an orchestrator, frozen subagents, critical steps and PARL's reward."""

from kimijax.swarm import agent, documents, geonames  # noqa: F401 (they register their kinds)
from kimijax.swarm.ledger import Ledger
from kimijax.swarm.search import Search

__all__ = ["Ledger", "Search"]
