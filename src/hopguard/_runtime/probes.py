"""The points at which the pytest plugin watches and disturbs every guard in the process."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from hopguard._runtime.agent import ActiveAgent
    from hopguard._runtime.request import OpenRequest
    from hopguard.core.errors import Violation
    from hopguard.core.gate import Verdict
    from hopguard.core.records import Handoff
    from hopguard.core.turns import Hop


class Probe:
    """Does nothing. A subclass overrides what it needs."""

    tracer_provider: TracerProvider | None = None
    """Takes the place of each guard's own provider."""

    def opened(self, request: OpenRequest) -> None:
        """A request has started. ``session.engine.policy`` is its guard's policy."""

    def looping(self, request: OpenRequest, agent: str) -> None:
        """``guard.run`` is about to call an agent, and will follow its handoff."""

    def hop(self, request: OpenRequest, hop: Hop) -> None:
        """A hop was made."""

    def judged(self, request: OpenRequest, verdict: Verdict) -> None:
        """Rules have looked at a tool call, and nobody has yet been asked to approve it."""

    def violation(self, request: OpenRequest, violation: Violation) -> None:
        """A violation was recorded."""

    def handoff(self, sender: ActiveAgent, handoff: Handoff | None) -> Handoff | None:
        """Return what the checks see in place of an agent's handoff, or of its having none."""
        return handoff

    def prompt(self, receiver: ActiveAgent, prompt: Any) -> Any:
        """Return what an agent is given, before the checks, in place of its prompt."""
        return prompt


PROBES: list[Probe] = []
