"""A tool whose body calls a tool of a server. The two are one call, which passes two gates."""

from __future__ import annotations

import re
from typing import NamedTuple, cast

from opentelemetry import context as otel

from hopguard._runtime.context import Scope
from hopguard._runtime.tool import RUNNING_TOOL, GatedCall
from hopguard.adapters._kit.handles import ToolRun, current_tools
from hopguard.core.gate import EarlierGate, grounds_of
from hopguard.core.turns import AgentTurn


class WrappingTool(NamedTuple):
    """The running call of a decorated tool, or of a framework's, that this code is inside."""

    gated: GatedCall
    run: ToolRun | None  # if it is a framework's

    @classmethod
    def here(cls, scope: Scope) -> WrappingTool | None:
        """Return the innermost running tool call, unless an agent has started under it."""
        marked = cast("tuple[GatedCall, AgentTurn | None] | None", otel.get_value(RUNNING_TOOL))
        found = [cls(marked[0], None)] if marked and marked[1] is scope.turn() else []
        found += [cls(run._gated, run) for run in current_tools()]
        ours = (one for one in found if one.gated.request is scope.request)
        return next((one for one in ours if one.gated.is_running), None)

    def stands_for(self, tool: str) -> bool:
        """Whether it has that tool's name, perhaps behind its server's, as in billing_refund."""
        return any(f"_{_plain(name)}".endswith(f"_{_plain(tool)}") for name in self.gated.names)

    def pass_on(self, tool: str, *, again: bool = False) -> EarlierGate | None:
        """Return what its gate has settled of a call of ``tool``, or ``None`` for a new call.

        Only the body's first call has been counted. ``again`` is a further round of one call.
        """
        gated = self.gated
        with gated.request.ledger.lock:
            is_counted, gated.passed_on = again or not gated.passed_on, True
        if not is_counted:
            return None
        if not self.stands_for(tool):
            return EarlierGate(first_start=(tool,) if again else ())
        verdict = gated.verdict
        return EarlierGate(
            names=gated.names,
            first_start=(*gated.names, *([tool] if again else [])) if gated.is_first else (),
            args=gated.args,
            approved=[rule.key for rule in verdict.approvals] if verdict else (),
            observed=[grounds_of(violation) for violation in verdict.violations] if verdict else (),
        )

    def settle(self, tool: str, *, failed: bool) -> None:
        """Keep a failed call out of ``ran``, even if the body returns its error as text."""
        if self.stands_for(tool):
            self.gated.failed = failed

    def passed_control(self) -> None:
        """The server's tool ran an agent, so the call is a delegation and no progress."""
        self.gated.passed_control()
        if self.run is not None:
            self.run.passed_control = True


def _plain(name: str) -> str:
    """Normalise a tool's name, since frameworks rewrite names to suit their models' providers."""
    return re.sub(r"[\W_]", "_", name.lower())
