"""Which tools each agent called, and how often."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from hopguard.telemetry._chains.chain import GUARD_ERRORS, Chain


@dataclass
class ToolUse:
    agent: str  # empty for a call that no agent made
    tool: str
    calls: int = 0  # including those that were blocked or failed
    requests: int = 0
    most_in_one_request: int = 0
    blocked: int = 0  # by any rule, but not if the rule was only observed
    failed: int = 0


class ToolUseTally:
    """Leaves out requests under spans="handoffs", where only a call that broke a rule is traced."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, str], ToolUse] = {}

    def add(self, chain: Chain) -> None:
        if chain.request and chain.request.handoffs_only:
            return
        steps = chain.steps("tool")
        for key, calls in Counter((step.agent, step.name) for step in steps).items():
            use = self._uses.setdefault(key, ToolUse(*key))
            use.calls += calls
            use.requests += 1
            use.most_in_one_request = max(use.most_in_one_request, calls)
        for step in steps:
            use = self._uses[step.agent, step.name]
            use.blocked += step.refused
            use.failed += step.failed and not step.refused and step.error not in GUARD_ERRORS

    def result(self) -> list[ToolUse]:
        """The busiest first, so that a table that is cut short still shows a loop."""
        return sorted(self._uses.values(), key=lambda use: (-use.calls, use.agent, use.tool))
