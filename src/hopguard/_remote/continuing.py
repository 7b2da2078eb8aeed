"""The part of a request that one process serves: how it starts, and what it passes on."""

from __future__ import annotations

import math
from contextlib import suppress

from opentelemetry import context as otel
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from hopguard._remote.sealing import Opened, Rejected
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import SCOPES, Scopes
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.request import OpenRequest, outside
from hopguard.core.errors import Violation
from hopguard.core.options import require
from hopguard.core.wire import envelope
from hopguard.core.wire.envelope import BranchState, ContinuedLedger
from hopguard.core.wire.parts import Data

_TRACE = TraceContextTextMapPropagator()


def check_max_age(max_age: object) -> None:
    ok = isinstance(max_age, (int, float)) and 0 < max_age < math.inf
    require(ok, "max_age", "a positive number of seconds", max_age)


def pack(request: OpenRequest, at: BranchState, *, inside: bool, pause: bool = False) -> Data:
    """Return an envelope's payload. ``inside`` says that the current span is the request's."""
    workflow = request.recorder.workflow
    carrier: dict[str, str] = {}
    if inside or workflow:
        _TRACE.inject(carrier, workflow.context if workflow and not inside else None)
    return {
        **envelope.save(request.ledger, at, pause=pause),
        "conversation_id": request.conversation_id,
        "trace": carrier,
    }


def scopes_without(config: GuardConfig) -> Scopes:
    return {other: scope for other, scope in SCOPES.get().items() if other is not config}


def continue_request(
    config: GuardConfig,
    opened: Opened,
    *,
    called: bool,
    ledger_class: type[ContinuedLedger] = ContinuedLedger,
) -> tuple[RequestEntry, ContinuedLedger]:
    """Open the request that an envelope holds. The caller must enter it and finish it."""
    data = opened.data
    if data["kind"] != "request":
        raise Rejected("unreadable")
    ledger = ledger_class(config.policy, data, called=called)
    # A server's task may have inherited the scope of the request before it on that connection.
    scopes = scopes_without(config) if called else None
    entry = RequestEntry(config, "", (), (), data["conversation_id"], join=False, scopes=scopes)
    entry.position = None  # never join an open request, even one from another envelope
    parent = _TRACE.extract(data["trace"], otel.get_current())
    if (ids := trace.get_current_span(parent).get_span_context()).is_valid:
        ledger.set_trace(trace.format_trace_id(ids.trace_id))
    entry.trace_context = parent
    entry.begin(ledger=ledger)
    entry.request.sticky = True
    # A service that traces nothing still passes the trace on.
    entry.trace_context = entry.trace_context or parent
    return entry, ledger


def reject(config: GuardConfig, rejected: Rejected) -> Violation:
    """Record an envelope that opens no request, on a span of its own, and return the error."""
    request, violation = outside(config), rejected.violation()
    request.recorder.open(otel.get_current())
    handle = request.recorder.workflow
    with suppress(Violation):
        request.report(request.ledger.record([violation], None, None, None), handle)
    if handle is not None:
        handle.end(request.ledger.tripped)
    return violation
