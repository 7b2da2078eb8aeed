from __future__ import annotations

from hopguard._runtime.agent import AgentProbe


class Fault(AgentProbe):
    """A probe that disturbs a chain, and knows whether it got the chance to."""

    def __init__(self, name: str, why_missed: str) -> None:
        self.injected = False
        self.missed = f"The fault {name} was never injected: {why_missed}."
