"""CrewAI: ``crew = hopguard.instrument(crew, guard)``."""

from __future__ import annotations

from typing import Any

from crewai import Crew

from hopguard import ConfigurationError, Guard
from hopguard.adapters import patch, require_same_guard
from hopguard.adapters.crewai import _agents, _crews
from hopguard.adapters.crewai._crews import check_agents, guard_of, mark


def instrument(crew: Any, guard: Guard) -> Any:
    """Guard a crew in place, and return it."""
    if not isinstance(crew, Crew):
        what = f"the class {crew.__name__}" if isinstance(crew, type) else type(crew).__name__
        raise ConfigurationError(
            f"For CrewAI, instrument a Crew, not {what}: crew = hopguard.instrument(crew, guard). "
            "In a Flow, instrument each crew that it kicks off."
        )
    require_same_guard("This Crew", guard_of(crew), guard)
    check_agents(crew, guard)
    # Classes are wrapped, since CrewAI builds new crews, managers and executors as it goes.
    # The wrappers do nothing outside a guarded kickoff.
    patch("crewai", [*_agents.HOOKS, *_crews.HOOKS])
    mark(crew, guard)
    return crew
