"""Strands Agents: ``hopguard.instrument(swarm, guard)``."""

from hopguard.adapters.strands.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
