"""LangGraph: ``graph = hopguard.instrument(builder.compile(), guard)``."""

from hopguard.adapters.langgraph.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
