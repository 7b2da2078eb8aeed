"""The view with one service for each agent: Jaeger colours spans and draws its graph by service."""

import copy
from collections.abc import Sequence

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from hopguard.telemetry import _names as names


class ServicePerAgentExporter(SpanExporter):
    """Wraps a span exporter, so that each agent appears as its own service, `{service}.{agent}`.

    Jaeger then gives each agent a colour, and a node in its graph.
    """

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        by_agent: dict[str | None, list[ReadableSpan]] = {}
        for span in spans:
            agent = _owner(span)
            by_agent.setdefault(agent, []).append(_moved(span, agent) if agent else span)
        # One call for each service: the Zipkin exporter names a whole batch after its first span.
        for batch in by_agent.values():
            if self._exporter.export(batch) is not SpanExportResult.SUCCESS:
                return SpanExportResult.FAILURE
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._exporter.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _owner(span: ReadableSpan) -> str | None:
    """The agent whose service shows the span, or None for the app's own."""
    attributes = span.attributes or {}
    operation = attributes.get(names.OPERATION)
    is_handoff = names.KIND in attributes
    if operation == names.INVOKE_WORKFLOW:
        return None
    if names.VIOLATION in attributes:
        # An alert's link searches the app's service. It finds a refused handoff through the
        # workflow span. That span names only one rule, so other violations stay in the app's
        # service.
        refused = is_handoff and attributes.get(names.MODE) == "enforce"
        agent = attributes.get(names.SENDER) if refused else None
    elif is_handoff and span.name.endswith(f"-> {names.UNKNOWN}"):
        agent = names.UNKNOWN  # A name that a model made up must not become a service.
    else:
        # A handoff is its sender's child, so in the receiver's service it draws that edge.
        agent = attributes.get(names.RECEIVER if is_handoff else names.AGENT_NAME)
    return agent if isinstance(agent, str) else None


def _moved(span: ReadableSpan, agent: str) -> ReadableSpan:
    service = f"{span.resource.attributes.get(SERVICE_NAME, 'unknown_service')!s}.{agent}"
    moved = copy.copy(span)  # Other exporters share the original.
    # There is no setter, and the constructor would lose the counts of dropped attributes.
    moved._resource = span.resource.merge(Resource({SERVICE_NAME: service}))
    return moved
