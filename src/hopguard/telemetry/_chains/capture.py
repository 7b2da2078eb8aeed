"""A private tracer provider that keeps its spans, for the demo and the pytest plugin."""

from __future__ import annotations

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from hopguard.telemetry._chains.chain import Chain, Span
from hopguard.telemetry._chains.collector import read_span
from hopguard.telemetry._chains.forest import assemble


class Capture(SpanProcessor):
    """Records every span of `provider`, whatever the OTEL_* variables say."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self.provider = TracerProvider(
            sampler=ALWAYS_ON,
            resource=Resource.get_empty(),
            shutdown_on_exit=False,
            span_limits=SpanLimits(max_span_attributes=128, max_span_attribute_length=1_000_000),
        )
        self.provider._disabled = False  # the SDK has no argument that overrides OTEL_SDK_DISABLED
        self.provider.add_span_processor(self)

    def on_end(self, span: ReadableSpan) -> None:
        self._spans.append(read_span(span))

    def chains(self) -> list[Chain]:
        return assemble(self._spans.copy())
