"""CrewAI: ``crew = hopguard.instrument(crew, guard)``."""

from hopguard.adapters.crewai.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
