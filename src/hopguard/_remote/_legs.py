"""The part of a request that one process serves: how it starts, and what it passes on."""

from __future__ import annotations

import math
from contextlib import suppress

from opentelemetry import context as otel
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from hopguard._context import SCOPES, Scopes
from hopguard._engine import Engine
from hopguard._opening import Opening
from hopguard._remote._sealing import Opened, Rejected, Remote
from hopguard._session import Session, outside
from hopguard.core import envelope
from hopguard.core.envelope import Continued, Position
from hopguard.core.errors import ConfigurationError, Violation
from hopguard.core.policy import require
from hopguard.core.positions import Data

_TRACE = TraceContextTextMapPropagator()


class _Elsewhere:
    """The tag of an agent that runs in another process."""

    package = None
    trace_context = None


def remote_of(engine: Engine) -> Remote:
    if engine.remote is None:
        raise ConfigurationError(
            "A request can leave its process only if the guard has keys: Guard(keys=[key]). "
            "An app that is one service needs only @guard.workflow. "
            "Make one with cryptography.fernet.Fernet.generate_key(), and give it to both sides."
        )
    remote: Remote = engine.remote
    return remote


def check_max_age(max_age: object) -> None:
    ok = isinstance(max_age, (int, float)) and 0 < max_age < math.inf
    require(ok, "max_age", "a positive number of seconds", max_age)


def pack(session: Session, at: Position, *, inside: bool, pause: bool = False) -> Data:
    """``inside`` says that the code now running is the request's, and so is the current span."""
    workflow = session.recorder.workflow
    carrier: dict[str, str] = {}
    if inside or workflow:
        _TRACE.inject(carrier, workflow.context if workflow and not inside else None)
    return {
        **envelope.save(session.ledger, at, pause=pause),
        "conversation_id": session.conversation_id,
        "trace": carrier,
    }


def scopes_without(engine: Engine) -> Scopes:
    return {other: scope for other, scope in SCOPES.get().items() if other is not engine}


def continue_request(engine: Engine, opened: Opened, *, called: bool) -> tuple[Opening, Continued]:
    """Open the request that an envelope holds. It is the caller's to enter and to finish."""
    data = opened.data
    if data["kind"] != "request":
        raise Rejected("unreadable")
    ledger = Continued(engine.policy, data, called=called, tag=_Elsewhere)
    # A server's task may have inherited the scope of the request before it on that connection.
    scopes = scopes_without(engine) if called else None
    opening = Opening(engine, "", (), (), data["conversation_id"], join=False, scopes=scopes)
    opening.place = None  # under another envelope too, this is a request of its own
    parent = _TRACE.extract(data["trace"], otel.get_current())
    if (ids := trace.get_current_span(parent).get_span_context()).is_valid:
        ledger.trace_id = trace.format_trace_id(ids.trace_id)
    opening.trace_context = parent
    opening.begin(ledger=ledger)
    opening.session.sticky = True
    # A service that traces nothing still passes the trace on.
    opening.trace_context = opening.trace_context or parent
    return opening, ledger


def reject(engine: Engine, rejected: Rejected) -> Violation:
    """Record an envelope that opens no request, on a span of its own, and return the error."""
    session, fault = outside(engine), rejected.violation()
    session.recorder.open(otel.get_current())
    record = session.recorder.workflow
    with suppress(Violation):
        session.report(session.ledger.enter([fault], None, None, None), record)
    if record is not None:
        record.end(session.ledger.tripped)
    return fault
