"""Appends spans to a file as OTLP JSON lines, which `hopguard report` reads."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from hopguard.telemetry import _names as names
from hopguard.telemetry._failures import log_failure

# Another library's span may hold a prompt or a URL. On a span lent to a guard, only these
# attributes and hopguard.* are recorded.
_OURS_ON_A_LENT_SPAN = (
    *(names.OPERATION, names.WORKFLOW_NAME, names.AGENT_NAME, names.TOOL_NAME),
    *(names.CONVERSATION_ID, names.ERROR_TYPE),
)


class FileRecorder(SpanProcessor):
    """Writes each span as it ends, because many servers exit without flushing.

    Each line is one write to a file that is opened for appending, so processes don't mix theirs.
    Of other libraries' spans it keeps the IDs and times, which link ours to each other.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def on_end(self, span: ReadableSpan) -> None:
        try:
            line = json.dumps(_document(span), separators=(",", ":")) + "\n"
            with open(self._path, "ab", buffering=0) as file:
                file.write(line.encode())
        except OSError as error:
            log_failure("Recording a span", error)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True


def _document(span: ReadableSpan) -> dict[str, Any]:
    assert span.context
    scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
    attributes = dict(span.attributes or {})
    if scope != "hopguard":
        lent = any(key.startswith("hopguard.") for key in attributes)
        attributes = {
            key: value
            for key, value in attributes.items()
            if lent and (key.startswith("hopguard.") or key in _OURS_ON_A_LENT_SPAN)
        }
    written = {
        "traceId": f"{span.context.trace_id:032x}",
        "spanId": f"{span.context.span_id:016x}",
        "parentSpanId": f"{span.parent.span_id:016x}" if span.parent else "",
        "name": span.name if scope == "hopguard" else scope,
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        "attributes": _pairs(attributes),
        "status": {"code": span.status.status_code.value},
    }
    service = {"service.name": span.resource.attributes.get("service.name", "")}
    scoped = {"scope": {"name": scope}, "spans": [written]}
    return {
        "resourceSpans": [{"resource": {"attributes": _pairs(service)}, "scopeSpans": [scoped]}]
    }


def _pairs(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: Any) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, float):
        return {"doubleValue": value}
    if isinstance(value, (list, tuple)):
        return {"arrayValue": {"values": [_value(item) for item in value]}}
    return {"stringValue": str(value)}
