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


def _names_of(case: Any) -> list[str]:
    """A gap names a case alone, with its style, or with all of its parameters."""
    style = case.callspec.params.get("style") if hasattr(case, "callspec") else None
    return [case.name, f"{case.originalname}[{style}]", case.originalname]


class Cases:
    driver: ClassVar[Driver]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "style" in metafunc.fixturenames:
            metafunc.parametrize("style", self.driver.styles)
        if "leavable_style" in metafunc.fixturenames:
            styles = [style for style in self.driver.styles if style not in self.driver.blocking]
            metafunc.parametrize("leavable_style", styles)

    @pytest.fixture(autouse=True)
    def spans(self) -> Spans:
        recorded_spans().clear()
        return recorded_spans()

    @pytest.fixture(autouse=True)
    def _expect_gaps(self, request: pytest.FixtureRequest) -> None:
        gaps, case = self.driver.gaps, request.node
        if reason := next((gaps[name] for name in _names_of(case) if name in gaps), None):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
