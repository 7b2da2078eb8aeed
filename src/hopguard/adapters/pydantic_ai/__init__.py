"""Pydantic AI: ``hopguard.instrument([triage, billing], guard)``."""

from hopguard.adapters.pydantic_ai.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
