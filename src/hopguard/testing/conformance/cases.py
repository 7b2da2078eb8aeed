"""What all the cases share: their driver, its styles and gaps, and the recorded spans."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from hopguard.testing.conformance.driver import Driver

Spans = Any  # an InMemorySpanExporter, whose spans' fields are all typed as optional


@functools.cache
def recorded_spans() -> Spans:
    """Record the global provider's spans, so that a framework's own show up beside ours."""
    if not isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        trace.set_tracer_provider(provider := TracerProvider())
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter


class Cases:
    driver: ClassVar[Driver]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "style" in metafunc.fixturenames:
            metafunc.parametrize("style", self.driver.styles)

    @pytest.fixture(autouse=True)
    def spans(self) -> Spans:
        recorded_spans().clear()
        return recorded_spans()

    @pytest.fixture(autouse=True)
    def _expect_gaps(self, request: pytest.FixtureRequest) -> None:
        gaps, case = self.driver.gaps, request.node
        if reason := gaps.get(case.name) or gaps.get(case.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
