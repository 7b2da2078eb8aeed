"""Google ADK: ``hopguard.instrument(runner, guard)``, or the same with an ``App``."""

from hopguard.adapters.google_adk.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
