"""`Guard(spans="handoffs")`. tests/tracers has it beside the real tracers."""

from contextlib import suppress

import pytest
from opentelemetry import context, trace

from hopguard import Handoff, ToolBlocked, Violation
from hopguard.telemetry import AgentSpanProcessor
from hopguard.telemetry._contexts import over_current
from tests.watching import RULES, TEXT, relay, relays

WORKFLOW = "invoke_workflow agents"


@pytest.fixture
def guard(telemetry):
    yield telemetry.guard(spans="handoffs", constraints=RULES)
    assert telemetry.unfinished == 0


def parents(telemetry):
    return {span.name: span.parent and telemetry.parent_of(span) for span in telemetry.spans}


def test_a_healthy_request_has_its_workflow_and_its_handoffs(telemetry, guard):
    a, b, c = relays(guard, "abc")
    with guard.request(TEXT):
        a(then=Handoff("b"))
        b(then=lambda: c(TEXT, then=guard.tool(lambda: None, name="read")))
    assert parents(telemetry) == {
        WORKFLOW: None,
        "handoff a -> b": WORKFLOW,
        "handoff b -> c": WORKFLOW,
    }
    found = telemetry.span(WORKFLOW).attributes
    keys = "spans", "path", "tool_calls"
    assert [found[f"hopguard.{key}"] for key in keys] == ["handoffs", "a > b > c", 1]


def test_a_step_that_only_fails_has_no_span(telemetry, guard):
    with pytest.raises(ZeroDivisionError), guard.request(TEXT):
        relay(guard, "a")(then=guard.tool(lambda: 1 / 0, name="divide"))
    assert telemetry.names == [WORKFLOW]
    assert telemetry.span(WORKFLOW).attributes["error.type"] == "ZeroDivisionError"


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_tool_with_a_violation_has_the_span_that_it_always_has(telemetry, mode):
    for spans in ("all", "handoffs"):
        guard = telemetry.guard(spans=spans, constraints=RULES, mode=mode)
        with suppress(ToolBlocked), guard.request(TEXT):
            relay(guard, "a")(then=guard.tool(lambda: None, name="drop_table"))
    usual, deferred = (span for span in telemetry.spans if span.name == "execute_tool drop_table")
    assert dict(deferred.attributes) == dict(usual.attributes)
    assert deferred.status.status_code == usual.status.status_code
    assert telemetry.parent_of(deferred) == WORKFLOW


def test_an_agent_with_a_violation_has_a_span_from_its_start(telemetry):
    guard = telemetry.guard(spans="handoffs", mode="observe", verbatim="require")
    a, b = relays(guard, "ab")
    with guard.request(TEXT):
        a(TEXT, then=Handoff("b"))
        b("Refund one.", then=lambda: telemetry.tracers.get_tracer("app").start_span("chat").end())
    agent, chat = telemetry.span("invoke_agent b"), telemetry.span("chat")
    assert agent.attributes["hopguard.violation"] == "request_altered"
    assert agent.start_time <= chat.start_time <= chat.end_time <= agent.end_time
    assert "invoke_agent a" not in telemetry.names


def test_the_apps_spans_keep_their_parents_and_name_the_agent(telemetry, guard):
    telemetry.tracers.add_span_processor(AgentSpanProcessor())
    traced = telemetry.tracers.get_tracer("app").start_as_current_span
    read = traced("their tool")(guard.tool(traced("query")(lambda: None), name="read"))
    with guard.request(TEXT), traced("their agent"):
        relay(guard, "a")(then=read)
    assert parents(telemetry) == {
        WORKFLOW: None,
        "their agent": WORKFLOW,
        "their tool": "their agent",
        "query": "their tool",
    }
    assert telemetry.span("query").attributes["gen_ai.agent.name"] == "a"


def test_entering_a_run_keeps_only_a_span_from_inside_its_request(telemetry, guard):
    traced = telemetry.tracers.get_tracer("app").start_as_current_span
    with guard.request(TEXT):
        ours, workflow = context.get_current(), trace.get_current_span()
        with traced("their agent") as theirs:
            assert trace.get_current_span(over_current(ours, None)) is theirs
    with traced("the caller"):
        assert trace.get_current_span(over_current(ours, None)) is workflow


@pytest.mark.parametrize("kind", ["agent", "tool"])
def test_a_call_outside_a_request_has_a_span_to_look_up(telemetry, guard, kind):
    with pytest.raises(Violation) as caught:
        getattr(guard, kind)(lambda task="": None, name="stray")()
    (span,) = telemetry.spans
    assert span.attributes["hopguard.violation"] == "no_request"
    assert caught.value.trace_id == f"{span.context.trace_id:032x}"
