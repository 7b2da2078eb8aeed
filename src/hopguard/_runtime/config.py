"""What a guard's decorators and adapters share: its policy, callbacks and providers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hopguard._runtime.callbacks import watch
from hopguard._runtime.pauses import PauseStore
from hopguard.core import near_names
from hopguard.core.errors import ConfigurationError, Violation
from hopguard.core.policy import Policy
from hopguard.core.records import ApprovalRequest, HandoffPackage
from hopguard.telemetry._failures import logger
from hopguard.telemetry._spans import Providers

_MOST_NAMES = 4096  # a model can make up names without end


@dataclass(eq=False, repr=False, kw_only=True)
class GuardConfig:
    policy: Policy
    providers: Providers
    require_request: bool
    propagate: bool
    before_handoff: Callable[[HandoffPackage], object] | None
    on_handoff: Callable[[HandoffPackage], object] | None
    on_violation: Callable[[Violation], object] | None
    approver: Callable[[ApprovalRequest], object] | None
    approval_timeout: float
    router: Callable[[HandoffPackage], str | None] | None
    fallback: str | None
    fallback_message: str | Callable[[Violation], str] | None
    # True once MCP is instrumented: its clients and servers must know which tool call they run in.
    follows_tools: bool = False
    warned: set[str] = field(default_factory=set)
    # The names that are known to be real, since they have been decorated or have run.
    agents_met: set[str] = field(default_factory=set)
    tools_met: set[str] = field(default_factory=set)
    decorated_agents: set[str] = field(default_factory=set)
    pauses: PauseStore = field(default_factory=PauseStore)

    def warn_once(self, message: str) -> None:
        if message not in self.warned and len(self.warned) < _MOST_NAMES:
            self.warned.add(message)
            logger.warning("Guard %r: %s", self.policy.name, message)

    def cannot_guard(self, reason: str) -> None:
        """Refuse work that the guard wouldn't see. In observe mode, only say so."""
        if self.policy.mode == "enforce":
            raise ConfigurationError(reason)
        self.warn_once(f"it only observes, so this runs unguarded: {reason}")

    def meet_agent(self, agent: str) -> None:
        """When an agent first starts, warn of rules that seem to misspell its name."""
        if len(self.agents_met) < _MOST_NAMES:
            self.agents_met.add(agent)
            if not near_names.has_limits(self.policy, agent):
                real = self.agents_met | self.decorated_agents
                for _, slip in near_names.agent_slips(self.policy, agent, real):
                    self.warn_once(slip)

    def meet_tool(self, names: Sequence[str]) -> None:
        """When a tool is first called, warn of rules that seem to misspell its name or aliases."""
        if names[0] not in self.tools_met and len(self.tools_met) < _MOST_NAMES:
            self.tools_met.update(names)
            for slip in near_names.tool_slips(self.policy.constraints.rules, names, self.tools_met):
                self.warn_once(slip)

    def consult(self, what: str, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call the user's function. In observe mode its failure must not reach the app."""
        if self.policy.mode == "enforce":
            return function(argument)
        return watch(what, function, argument)
