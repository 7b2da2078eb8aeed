"""The errors that a guard raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

Mode = Literal["enforce", "observe"]
Outcome = Literal["stopped", "blocked", "corrected", "fallback", "observed"]


class ConfigurationError(Exception):
    """hopguard was set up or called wrongly.

    It is not a `Violation`: no agent is at fault, and the guard doesn't stop the request for it.
    """


class Violation(Exception):
    """An agent broke a rule. Each kind of rule has its own subclass.

    ``str(error)`` may quote a model, such as a handoff's reason, so don't show it to a customer.

    Attributes:
        rule: The name of the rule, such as ``"hop_limit"``.
        summary: The message without anything that a user or a model wrote. Spans and logs use it.
        sender: The agent that handed off, or that called the tool.
        receiver: The agent that it handed off to, if any.
        tool: The tool that it called, if any.
        path: The names of the agents on the path so far.
        constraint_ids: The IDs of the constraints concerned.
        trace_id: The ID of the request's trace, if it has one.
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
    """A sender said exactly the same thing to a receiver more than ``max_repeats`` times."""

    rule = "ping_pong"


class ToolLoopDetected(Violation, RuntimeError):
    """An agent made exactly the same tool call more than ``max_tool_repeats`` times.

    If the tool is meant to poll, list it in ``Guard(repeatable=...)``.
    """

    rule = "tool_loop"


class BudgetExceeded(Violation, RuntimeError):
    """The request has spent its ``Budget`` of tool calls, model calls, tokens or seconds."""

    rule = "budget"


class UnknownReceiver(Violation, KeyError):
    """A handoff names an agent that the guard doesn't know.

    If the agent is real, decorate it, declare it, or list it in ``Guard(agents=...)``.
    """

    rule = "unknown_receiver"


class RequestAltered(Violation):
    """The user's words were changed or lost on their way to an agent.

    Either a handoff carried a different ``request``, or a prompt lacked the words under
    ``verbatim="require"``.
    """

    rule = "request_altered"


class ConstraintDropped(Violation):
    """A constraint is missing from the copy in an agent's handoff, or from its ``echo``."""

    rule = "constraint_dropped"


class ConstraintAltered(Violation):
    """An agent edited, added or duplicated a constraint in the copy that its handoff carries."""

    rule = "constraint_altered"


class HandoffRefused(Violation):
    """An agent's rules don't allow a handoff.

    ``rule`` is ``route_refused`` if ``hands_to`` or ``accepts`` forbids it, and ``invalid_input``
    if its context doesn't fit the receiver's ``input_type``.
    """

    rule = "route_refused"


class ToolBlocked(Violation, PermissionError):
    """A tool call was forbidden, and didn't run. The request carries on.

    Give ``str(error)`` to the model as the call's result. ``rule`` is ``tool_blocked`` if a
    constraint forbids the call, and ``tool_not_allowed`` if the agent's ``tools`` doesn't list it.
    """

    rule = "tool_blocked"
    outcome = "blocked"


class NoRequest(Violation):
    """A guarded agent or tool was called outside any request.

    Call it under ``guard.request``, ``@guard.workflow`` or ``guard.run``.
    """

    rule = "no_request"


class EnvelopeRejected(Violation):
    """A snapshot or an envelope can't be trusted.

    It was altered, is too old, was made with another key, or is in a newer format.
    """

    rule = "envelope_rejected"


def violation_in(error: BaseException | None) -> Violation | None:
    """Return the violation that ``error`` is, was caused by, or holds in a group, or ``None``."""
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
