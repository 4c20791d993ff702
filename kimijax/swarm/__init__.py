"""Kimi K2.5's Agent Swarm: an orchestrator, frozen subagents, critical steps and PARL's reward."""

from kimijax.swarm import (
    documents,  # noqa: F401 (for their kinds)
    geonames,  # noqa: F401 (for their kinds)
    ledger,  # noqa: F401 (for their kinds)
    orchestrator,  # noqa: F401 (for their kinds)
)
from kimijax.swarm.ledger import Ledger
from kimijax.swarm.search import Search

__all__ = ["Ledger", "Search"]
