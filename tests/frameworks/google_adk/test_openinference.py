"""Beside OpenInference, which wraps the same functions and opens its spans in ``__aiter__``."""

import pytest
from opentelemetry import trace

from hopguard.adapters.google_adk import ADAPTER
from hopguard.testing.conformance.outcomes import outcomes
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import REQUEST, Call
from tests.frameworks.google_adk.driver import driver

pytestmark = pytest.mark.newest


@pytest.fixture
def tracer(spans):
    from openinference.instrumentation.google_adk import GoogleADKInstrumentor

    ADAPTER.uninstall()
    yield GoogleADKInstrumentor()
    ADAPTER.uninstall()
    GoogleADKInstrumentor().uninstrument()
    ADAPTER.uninstall()


def theirs(spans):
    kinds = ((s.name, s.attributes.get("openinference.span.kind")) for s in spans)
    # A transfer's span loses this prefix, so that it isn't counted as a tool beside the handoff.
    return sorted((name.removeprefix("execute_tool "), kind) for name, kind in kinds if kind)


@pytest.mark.parametrize("style", driver.styles)
@pytest.mark.parametrize("first", ["guard", "openinference"])
def test_its_spans_are_the_same_with_a_guard(first, style, tracer, spans):
    def team():
        return handoff(Call("read_records"), Call("delete_records"))

    if first == "guard":
        ADAPTER.install()
    tracer.instrument(tracer_provider=trace.get_tracer_provider())
    driver.run(driver.team(team()), REQUEST, style)
    unguarded = theirs(spans.get_finished_spans())
    spans.clear()

    serve(driver, world := team(), make_guard(), style)
    ended = spans.get_finished_spans()
    assert (world.ran_names, outcomes(spans)) == (["read_records"], ["finished"])
    assert theirs(ended) == unguarded
    (root,) = [span for span in ended if span.parent is None]
    assert root.attributes["openinference.span.kind"] == "CHAIN"
    assert "Refund ALL" in root.attributes["input.value"]
