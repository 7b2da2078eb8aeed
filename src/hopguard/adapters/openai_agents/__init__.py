"""The OpenAI Agents SDK: ``Runner = hopguard.instrument(Runner, guard)``."""

from hopguard.adapters.openai_agents.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
