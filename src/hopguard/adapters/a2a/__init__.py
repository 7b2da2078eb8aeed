"""A2A: ``hopguard.instrument(client, guard)``, or ``instrument(executor, guard, name=...)``."""

from hopguard.adapters.a2a.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
