"""What a guard's decorators and adapters share: its policy, callbacks and providers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hopguard._runtime.callbacks import watch
from hopguard._runtime.pauses import PauseStore
from hopguard.core.errors import Violation
from hopguard.core.policy import Policy
from hopguard.core.records import ApprovalRequest, HandoffPackage
from hopguard.telemetry._failures import logger
from hopguard.telemetry._spans import Providers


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
    warned: set[str] = field(default_factory=set)

    pauses: PauseStore = field(default_factory=PauseStore)

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning("Guard %r: %s", self.policy.name, message)

    def consult(self, what: str, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call the user's function. In observe mode its failure must not reach the app."""
        if self.policy.mode == "enforce":
            return function(argument)
        return watch(what, function, argument)
