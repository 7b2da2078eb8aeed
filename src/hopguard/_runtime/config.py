"""What a guard's decorators and adapters share: its policy, callbacks and providers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hopguard.core.errors import Violation
from hopguard.core.policy import Policy
from hopguard.core.records import ApprovalRequest, HandoffPackage
from hopguard.telemetry._failures import log_failure
from hopguard.telemetry._spans import Providers

if TYPE_CHECKING:
    from hopguard._api.agent import DecoratedAgent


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
    sealer: Any = None  # keys and store, if requests cross processes
    # The decorated agents by name. A second entry means that two functions have taken it.
    sites: dict[str, list[DecoratedAgent]] = field(default_factory=dict)
    tools: set[str] = field(default_factory=set)
    pauses: dict[Any, Any] = field(default_factory=dict)

    def consult(self, what: str, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call the user's function. In observe mode its failure must not reach the app."""
        if self.policy.mode == "enforce":
            return function(argument)
        return watch(what, function, argument)


def watch(what: str, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except Exception as error:
        log_failure(what, error)
        return None
