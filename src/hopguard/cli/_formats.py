"""Reads spans from the JSON of Jaeger, Tempo and OTLP."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from hopguard.cli._documents import read_documents
from hopguard.cli._errors import CommandError
from hopguard.telemetry._chains.chain import Span, read_step

_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs", "resourceProfiles"}


def read_spans(file: BinaryIO, source: str, notes: list[str]) -> Iterator[Span]:
    """Reads one JSON document, or one after another as the OpenTelemetry Collector writes them."""
    for line, document in read_documents(file, source, notes):
        try:
            yield from _document(document)
        except (
            KeyError,
            TypeError,
            AttributeError,
            ValueError,
            OverflowError,
            RecursionError,
        ) as error:
            raise CommandError(
                f"{source}, line {line}: not traces in Jaeger, Tempo or OTLP JSON "
                f"({_cause(error)})."
            ) from None


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, RecursionError):
        return "nested too deeply"
    return str(error) if isinstance(error, ValueError) else "a field has the wrong type"


def _document(document: Any) -> Iterator[Span]:
    if isinstance(document, list):  # what `jq --slurp` or `jq .data` leaves
        for item in document:
            yield from _document(item)
    elif not isinstance(document, dict):
        raise ValueError("expected an object")
    elif "result" in document:  # how Jaeger's API wraps OTLP
        yield from _document(document["result"])
    elif "resourceSpans" in document:
        yield from _otlp(document["resourceSpans"])
    elif "batches" in document:  # version 1 of Tempo's API, and Grafana's download
        yield from _otlp(document["batches"])
    elif "trace" in document:  # version 2
        yield from _document(document["trace"] or {})
    elif "traces" in document:
        raise ValueError("it is a search's result. Fetch each trace by its ID")
    elif document.get("errors") and not document.get("data"):
        raise ValueError(f"it is an error from Jaeger: {document['errors'][0]['msg']}")
    elif document.get("error"):
        raise ValueError(f"it is an error from Jaeger: {document['error']['message']}")
    elif "data" in document:
        yield from _document(document["data"] or [])
    elif "spans" in document:
        yield from map(_jaeger_span, document["spans"] or [])
    elif document and not _OTHER_SIGNALS & document.keys():
        raise ValueError('expected "resourceSpans", "batches", "data" or "spans"')


def _jaeger_span(span: Mapping[str, Any]) -> Span:
    tags = {tag["key"]: tag.get("value", "") for tag in span.get("tags") or []}
    trace_id = _jaeger_id(span["traceID"], 32)
    parents = [
        reference["spanID"]
        for reference in span.get("references") or []
        if reference["refType"] == "CHILD_OF" and _jaeger_id(reference["traceID"], 32) == trace_id
    ]
    start = int(span["startTime"]) * 1000
    failed = str(tags.get("error")).lower() == "true" or tags.get("otel.status_code") == "ERROR"
    return Span(
        trace_id=trace_id,
        span_id=_jaeger_id(span["spanID"], 16),
        parent_id=_jaeger_id(parents[0], 16) if parents else "",
        start=start,
        end=start + int(span.get("duration", 0)) * 1000,
        step=read_step(_scope_tag(tags), tags, failed),
    )


def _jaeger_id(text: str, digits: int) -> str:
    return text.lower().zfill(digits)  # Jaeger leaves out leading zeros


def _scope_tag(tags: Mapping[str, object]) -> str:
    return str(tags.get("otel.scope.name") or tags.get("otel.library.name") or "")


def _otlp(resources: list[Any] | None) -> Iterator[Span]:
    # Jaeger 1 answers in an early OTLP, where a scope was called an instrumentation library.
    for resource in resources or []:
        for group in resource.get("scopeSpans") or resource.get("instrumentationLibrarySpans", []):
            scope = group.get("scope") or group.get("instrumentationLibrary") or {}
            for span in group.get("spans") or []:
                yield _otlp_span(span, scope.get("name", ""))


def _otlp_span(span: Mapping[str, Any], scope: str) -> Span:
    attributes = {
        # A value is an object with one key that names its type, such as {"intValue": "3"}.
        attribute["key"]: next(iter((attribute.get("value") or {}).values()), "")
        for attribute in span.get("attributes") or []
    }
    failed = (span.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR")
    return Span(
        trace_id=_otlp_id(span["traceId"]),
        span_id=_otlp_id(span["spanId"]),
        parent_id=_otlp_id(span.get("parentSpanId") or ""),
        start=int(span.get("startTimeUnixNano", 0)),
        end=int(span.get("endTimeUnixNano", 0)),
        step=read_step(scope or _scope_tag(attributes), attributes, failed),
    )


def _otlp_id(text: str) -> str:
    # OTLP says hex. Jaeger 1 and protobuf's own JSON write base64, which at these sizes ends in =.
    return base64.b64decode(text).hex() if text.endswith("=") else text.lower()
