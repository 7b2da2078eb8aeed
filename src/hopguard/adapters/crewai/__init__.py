"""CrewAI: ``crew = hopguard.instrument(crew, guard)``."""

from __future__ import annotations

import functools
from typing import Any

from crewai import Crew

from hopguard import ConfigurationError, Guard
from hopguard.adapters.crewai._agents import watch_executors
from hopguard.adapters.crewai._crews import check_agents, guard_of, mark, watch_crews


def instrument(crew: Any, guard: Guard) -> Any:
    """Guard a crew in place, and return it."""
    if not isinstance(crew, Crew):
        what = f"the class {crew.__name__}" if isinstance(crew, type) else type(crew).__name__
        raise ConfigurationError(
            f"For CrewAI, instrument a Crew, not {what}: crew = hopguard.instrument(crew, guard). "
            "In a Flow, instrument each crew that it kicks off."
        )
    if (known := guard_of(crew)) is not None and known is not guard:
        raise ConfigurationError(f"This Crew is already under the guard {known.name!r}.")
    check_agents(crew)
    _patch_crewai()
    mark(crew, guard)
    return crew


@functools.cache
def _patch_crewai() -> None:
    """Classes are wrapped, since CrewAI builds new crews, managers and executors as it goes.

    The wrappers do nothing outside a guarded kickoff.
    """
    watch_executors()
    watch_crews()
