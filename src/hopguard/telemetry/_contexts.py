"""What hopguard keeps in OpenTelemetry's context, and how that meets another tracer's spans."""

from __future__ import annotations

from opentelemetry.context import Context, create_key, get_current
from opentelemetry.trace import Span, get_current_span, set_span_in_context

# Holds the name of the agent in control, or a function that gives it.
AGENT_KEY = create_key("hopguard.agent")
# Under Guard(spans="handoffs"), holds the workflow span that the running code is below.
WORKFLOW_KEY = create_key("hopguard.workflow")


def innermost_span(ours: Context) -> Span:
    """Return the span of ``ours``, or another tracer's that stands in for a step of ours.

    Where agents and tools have no spans of ours, work stays under the span that is current,
    provided that this is inside the same request.
    """
    workflow = ours.get(WORKFLOW_KEY)
    inside = workflow is not None and get_current().get(WORKFLOW_KEY) is workflow
    return get_current_span(None if inside else ours)


def over_current(ours: Context, span: Span | None) -> Context:
    """Return the current trace context, with our span and our agent's name in it."""
    kept = {key: ours.get(key) for key in (AGENT_KEY, WORKFLOW_KEY)}
    merged = Context({**ours, **get_current(), **kept})
    return set_span_in_context(span or innermost_span(ours), merged)
