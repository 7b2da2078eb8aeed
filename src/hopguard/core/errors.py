"""The errors that a guard raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

Mode = Literal["enforce", "observe"]
Outcome = Literal["stopped", "blocked", "corrected", "fallback", "observed"]


class ConfigurationError(Exception):
    """hopguard's API was misused. No agent is at fault, and no request is tripped."""


class Violation(Exception):
    """An agent broke a rule.

    ``str(error)`` may quote a handoff's reason. ``summary`` says the same without anything that
    a user or a model wrote, and is what goes into spans and logs.
    """

    rule = "violation"
    outcome: Outcome = "stopped"
    """What came of it. Only ``stopped`` and ``fallback`` end the request."""
    partial: str | None = None
    """The last text that an agent produced. It stays out of spans, logs, pickles and envelopes."""
    _advice = ""  # what a model is told in place of the message, if this can be corrected

    def __init__(
        self,
        message: str,
        *,
        summary: str | None = None,
        rule: str | None = None,
        sender: str | None = None,
        receiver: str | None = None,
        hop: int = 0,
        path: Sequence[str] = (),
        trace_id: str | None = None,
        constraint_ids: Sequence[str] = (),
        tool: str | None = None,
        ping_pong: bool = False,
        mode: Mode = "enforce",
    ) -> None:
        super().__init__(message)
        self.summary = summary or message
        self.rule = rule or type(self).rule
        self.sender = sender
        self.receiver = receiver
        self.hop = hop
        self.path = tuple(path)
        self.trace_id = trace_id
        self.constraint_ids = tuple(constraint_ids)
        self.tool = tool
        self.ping_pong = ping_pong
        self.mode = mode

    def __str__(self) -> str:
        # KeyError would quote the message.
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args[:1], {k: v for k, v in vars(self).items() if k != "partial"}


class HopLimitExceeded(Violation, RuntimeError):
    """A hop would exceed ``max_hops`` or ``max_total_hops``."""

    rule = "hop_limit"


class PingPongDetected(HopLimitExceeded):
    """A sender said the very same thing to a receiver more than ``max_repeats`` times."""

    rule = "ping_pong"


class ToolLoopDetected(Violation, RuntimeError):
    """An agent made the identical tool call more than ``max_tool_repeats`` times."""

    rule = "tool_loop"


class BudgetExceeded(Violation, RuntimeError):
    """The request has spent its ``Budget`` of tool calls, model calls, tokens or seconds."""

    rule = "budget"


class UnknownReceiver(Violation, KeyError):
    """A handoff names an agent that doesn't exist."""

    rule = "unknown_receiver"


class RequestAltered(Violation):
    """The user's words did not arrive verbatim."""

    rule = "request_altered"


class ConstraintDropped(Violation):
    """An agent lost a constraint that it was given."""

    rule = "constraint_dropped"


class ConstraintAltered(Violation):
    """An agent edited, added or duplicated a constraint."""

    rule = "constraint_altered"


class HandoffRefused(Violation):
    """A handoff took a forbidden route (``route_refused``) or had bad input (``invalid_input``)."""

    rule = "route_refused"


class ToolBlocked(Violation, PermissionError):
    """A constraint (``tool_blocked``) or the agent's ``tools`` (``tool_not_allowed``) said no.

    It leaves the request running.
    """

    rule = "tool_blocked"
    outcome = "blocked"


class NoRequest(Violation):
    """An agent or tool was called outside any request."""

    rule = "no_request"


class EnvelopeRejected(Violation):
    """A snapshot is altered, too old, from another key or from a newer format."""

    rule = "envelope_rejected"


def violation_in(error: BaseException | None) -> Violation | None:
    """Find the violation that an error is, wraps, or holds as a group of errors."""
    left, seen = [error], set()
    while left:
        if (error := left.pop()) is None or id(error) in seen:
            continue
        if isinstance(error, Violation):
            return error
        seen.add(id(error))
        grouped = getattr(error, "exceptions", None)
        left += [error.__cause__, *(grouped if isinstance(grouped, tuple) else ())]
    return None


def quote(name: object) -> str:
    """Show a name that a model may have made up: short, and with no control characters."""
    text = str(name)
    return repr(text if len(text) <= 80 else text[:79] + "…")
