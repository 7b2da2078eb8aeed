"""Names the current agent on other libraries' spans."""

from __future__ import annotations

from opentelemetry.context import Context, get_value
from opentelemetry.sdk.trace import Span, SpanProcessor

from hopguard.telemetry import _names as names
from hopguard.telemetry._contexts import AGENT_KEY


class AgentSpanProcessor(SpanProcessor):
    """Adds the running agent's name to other libraries' spans, as ``gen_ai.agent.name``.

    `setup` adds it for you. Otherwise, add it to your own tracer provider.
    """

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        scope = span.instrumentation_scope
        if names.AGENT_NAME in (span.attributes or ()) or (scope and scope.name == "hopguard"):
            return
        agent = get_value(AGENT_KEY, parent_context) or get_value(AGENT_KEY)
        if callable(agent):
            agent = agent()
        if isinstance(agent, str):
            span.set_attribute(names.AGENT_NAME, agent)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        # The base class returns None in older SDKs, which stops the processors after it.
        return True
