"""Guards the handoffs between LLM agents."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hopguard import filters, telemetry
    from hopguard._api.guard import Guard
    from hopguard._api.request import Request
    from hopguard._runtime.context import current
    from hopguard.adapters._kit.registry import instrument
    from hopguard.core.budget import Budget
    from hopguard.core.errors import (
        BudgetExceeded,
        ConfigurationError,
        ConstraintAltered,
        ConstraintDropped,
        EnvelopeRejected,
        HandoffRefused,
        HopLimitExceeded,
        NoRequest,
        PingPongDetected,
        RequestAltered,
        ToolBlocked,
        ToolLoopDetected,
        UnknownReceiver,
        Violation,
    )
    from hopguard.core.records import ApprovalRequest, Constraint, Handoff, HandoffPackage

__all__ = [
    "ApprovalRequest",
    "Budget",
    "BudgetExceeded",
    "ConfigurationError",
    "Constraint",
    "ConstraintAltered",
    "ConstraintDropped",
    "EnvelopeRejected",
    "Guard",
    "Handoff",
    "HandoffPackage",
    "HandoffRefused",
    "HopLimitExceeded",
    "NoRequest",
    "PingPongDetected",
    "Request",
    "RequestAltered",
    "ToolBlocked",
    "ToolLoopDetected",
    "UnknownReceiver",
    "Violation",
    "current",
    "filters",
    "instrument",
    "telemetry",
]

# Names load on first use, since pytest imports this package for its plugin in every run.
_HOMES = {
    "ApprovalRequest": "core.records",
    "Budget": "core.budget",
    "Constraint": "core.records",
    "Guard": "_api.guard",
    "Handoff": "core.records",
    "HandoffPackage": "core.records",
    "Request": "_api.request",
    "current": "_runtime.context",
    "instrument": "adapters._kit.registry",
}

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name in ("filters", "telemetry"):
            return import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"{__name__}.{_HOMES.get(name, 'core.errors')}")
        globals()[name] = getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
