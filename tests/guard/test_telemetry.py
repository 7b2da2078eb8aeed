import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from opentelemetry.trace import StatusCode

from hopguard import Guard, Handoff, HopLimitExceeded, Violation, current
from hopguard.telemetry import AgentSpanProcessor
from tests.watching import RULES, TEXT, relay, relays


def test_the_spans_of_a_healthy_chain(telemetry):
    guard = telemetry.guard(name="support", constraints=RULES)
    a, b, c = relays(guard, "abc")
    read = guard.tool(lambda: None, name="read")
    with (
        telemetry.tracers.get_tracer("app").start_as_current_span("POST /chat"),
        guard.request(TEXT, conversation_id="c-1") as request,
    ):
        a(then=Handoff("b"))
        digest = b(then=lambda: (c(TEXT, then=read), current().digest)[1])
    ours = telemetry.spans[:-1]
    assert {span.name: telemetry.parent_of(span) for span in ours} == {
        "invoke_workflow support": "POST /chat",
        "invoke_agent a": "invoke_workflow support",
        "handoff a -> b": "invoke_agent a",
        "invoke_agent b": "invoke_workflow support",
        "handoff b -> c": "invoke_agent b",
        "invoke_agent c": "invoke_agent b",
        "execute_tool read": "invoke_agent c",
    }
    expected = {
        "invoke_workflow support": {"path": "a > b > c", "mode": "enforce", "hops": 2, "depth": 2},
        "invoke_agent a": {"hop": 0, "path": "a", "verbatim": "unchecked"},
        "invoke_agent b": {"hop": 1, "path": "a > b", "verbatim": "restored"},
        "invoke_agent c": {"hop": 2, "path": "a > b > c", "verbatim": "present"},
        "handoff a -> b": {
            "sender": "a",
            "receiver": "b",
            "kind": "transfer",
            "hop": 1,
            "path": "a > b",
        },
        "handoff b -> c": {
            "sender": "b",
            "receiver": "c",
            "kind": "delegation",
            "hop": 2,
            "path": "a > b > c",
        },
        "execute_tool read": {"hop": 2},
    }
    for span in ours:
        operation, subject, *_ = span.name.split()
        attributes = {f"hopguard.{key}": value for key, value in expected[span.name].items()}
        attributes["gen_ai.operation.name"] = operation
        attributes |= {"gen_ai.workflow.name": "support", "gen_ai.conversation.id": "c-1"}
        if operation == "execute_tool":
            attributes |= {"gen_ai.tool.name": "read", "gen_ai.agent.name": "c"}
        elif operation != "invoke_workflow":
            attributes["gen_ai.agent.name"] = subject
        if operation == "invoke_agent":
            attributes["hopguard.constraints.digest"] = digest
        if operation.startswith("invoke_"):
            attributes |= {"hopguard.model_calls": 0, "hopguard.tokens": 0}
            attributes["hopguard.tool_calls"] = int(subject in ("c", "support"))
        assert dict(span.attributes) == attributes
        assert (f"{span.context.trace_id:032x}", span.status.is_ok) == (request.trace_id, True)


def test_a_violation_is_on_its_span_and_on_the_workflow(telemetry, caplog):
    guard = telemetry.guard(max_hops=24, constraints=RULES)
    a, b = relays(guard, "ab")
    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT) as request:
        with suppress(PermissionError):
            guard.tool(lambda: None, name="drop_it")()
        while True:
            a(then=Handoff("b")), b(then=Handoff("a"))
    tool, refused, workflow = [s for s in telemetry.spans if not s.status.is_ok]
    assert (tool.attributes["hopguard.violation"], tool.attributes["hopguard.constraint"]) == (
        "tool_blocked",
        "C3",
    )
    assert refused.name == "handoff a -> b" and caught.value.trace_id == request.trace_id
    for span in (refused, workflow):
        assert span.attributes["hopguard.violation"] == "hop_limit"
        assert span.attributes["hopguard.ping_pong"] is True
        assert span.attributes["hopguard.path"] == " > ".join("ab" * 10)
        assert span.attributes["error.type"] == "HopLimitExceeded"
    assert [(r.name, r.levelno) for r in caplog.records] == [("hopguard", logging.WARNING)] * 2
    assert "Path: ... > a > b" in caplog.text


def test_one_hand_back_is_no_ping_pong_and_a_repeated_edge_is_only_labelled(telemetry):
    guard = telemetry.guard()
    a, b = relays(guard, "ab")
    for calls in ([a, b, a], [a, b, a, b]):
        with guard.request(TEXT):
            for call in calls:
                call()
    labelled = [s.name for s in telemetry.spans if s.attributes.get("hopguard.ping_pong")]
    assert labelled == ["handoff a -> b", "invoke_workflow agents"]


@pytest.mark.parametrize(
    ("options", "prompt", "status"),
    [
        ({"mode": "observe"}, "x", "missing"),
        ({"mode": "observe"}, TEXT, "present"),
        ({"verbatim": "require"}, "x", "missing"),
        ({"verbatim": "off"}, TEXT, "unchecked"),
        ({}, 7, "unchecked"),
    ],
)
def test_verbatim_says_what_was_seen(telemetry, options, prompt, status):
    guard = telemetry.guard(**options)
    a, b = relays(guard, "ab")
    with suppress(Violation), guard.request(TEXT):
        a(), b(prompt)
    assert telemetry.span("invoke_agent b").attributes["hopguard.verbatim"] == status


def leak_everywhere(telemetry, caplog):
    def fail(_=None):
        raise ValueError(secret)

    secret = "SEC" + "RET"
    guard = telemetry.guard(on_handoff=fail)
    a, b = relays(guard, "ab")
    rule = {"id": "C1", "forbids": "drop", "description": secret}
    with suppress(Violation), guard.request(secret, constraints=[rule]):
        a(secret, then=Handoff("b", secret, secret, {"x": secret}))
        for name in ("read", "drop"):
            with suppress(ValueError, PermissionError):
                b(secret, then=lambda name=name: guard.tool(fail, name=name)(secret))
        b(then=Handoff("ghost", secret))
    return "".join(span.to_json() for span in telemetry.spans) + caplog.text


@pytest.mark.parametrize("setting", ["", "NO_CONTENT", "EVENT_ONLY"])
def test_content_stays_out_by_default(telemetry, caplog, monkeypatch, setting):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", setting)
    recorded = leak_everywhere(telemetry, caplog)
    assert "SECRET" not in recorded and "on_handoff failed with ValueError" in recorded


@pytest.mark.parametrize("setting", ["true", "SPANS_ONLY"])
def test_an_unknown_capture_setting_is_warned_of_once(telemetry, caplog, monkeypatch, setting):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", setting)
    recorded = leak_everywhere(telemetry, caplog)
    assert "SECRET" not in recorded
    assert recorded.count(f"CAPTURE_MESSAGE_CONTENT is {setting!r}") == 1


@pytest.mark.parametrize("setting", ["SPAN_ONLY", "span_and_event"])
def test_content_is_recorded_on_request(telemetry, caplog, monkeypatch, setting):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", setting)
    leak_everywhere(telemetry, caplog)
    assert telemetry.span("invoke_workflow agents").attributes["hopguard.request"] == "SECRET"
    assert telemetry.span("handoff a -> b").attributes["hopguard.task"] == "SECRET"
    read = telemetry.span("execute_tool read")
    assert read.attributes["gen_ai.tool.call.arguments"] == '{"_": "SECRET"}'
    assert (read.status.status_code, read.status.description) == (StatusCode.ERROR, "SECRET")


def test_the_processor_names_the_agent_on_other_spans(telemetry):
    telemetry.tracers.add_span_processor(AgentSpanProcessor())
    guard, tracer = telemetry.guard(), telemetry.tracers.get_tracer("app")
    a, b = relays(guard, "ab")

    def chat(name, **attributes):
        tracer.start_span(name, attributes=attributes).end()

    def work():
        b(then=lambda: pool.submit(guard.tool(chat), "in b").result())
        chat("in a"), chat("named", **{"gen_ai.agent.name": "own"})

    with guard.request(TEXT), ThreadPoolExecutor() as pool:
        a(then=work), chat("between")
    named = {s.name: s.attributes.get("gen_ai.agent.name") for s in telemetry.spans}
    assert [named[name] for name in ("in a", "in b", "named", "between")] == ["a", "b", "own", None]


def test_the_metrics_of_two_guards_on_one_provider(telemetry):
    for name, mode in (("one", "enforce"), ("two", "observe")):
        guard = telemetry.guard(name=name, mode=mode, max_hops=2)
        a, b = relays(guard, "ab")
        with suppress(Violation), guard.request(TEXT):
            a(), b(then=Handoff("ghost"))

    def values(name, field="value"):
        points = telemetry.points(name)
        return {
            tuple(v for _, v in sorted(p.attributes.items())): getattr(p, field) for p in points
        }

    assert values("hopguard.handoffs") == {
        ("one", "b", "a"): 1,
        ("two", "b", "a"): 1,
        ("two", "unknown", "b"): 1,
    }
    violations = values("hopguard.violations")
    assert violations == {
        ("one", "enforce", "stopped", "unknown", "unknown_receiver", "b"): 1,
        ("two", "observe", "observed", "unknown", "unknown_receiver", "b"): 1,
    }
    times = values("hopguard.violation.last_time")
    assert times.keys() == violations.keys() and all(
        0 <= time.time() - t < 600 for t in times.values()
    )
    assert values("hopguard.request.hops", "sum") == {("one",): 1, ("two",): 2}
    assert values("hopguard.request.limit_used", "sum") == {("one",): 0.5, ("two",): 1}
    assert "handoff b -> unknown" in telemetry.names and "ghost" not in "".join(telemetry.names)


def test_label_sets_stay_bounded(telemetry):
    guard = Guard(max_hops=1, agents=["*"], meter_provider=telemetry.meters)
    a = relay(guard, "a")
    for n in range(1500):
        with guard.request(TEXT):
            a(then=Handoff(f"made-up-{n}"))
    points = telemetry.points("hopguard.handoffs")
    assert (len(points), sum(point.value for point in points)) == (1001, 1500)


def test_a_call_outside_a_request_leaves_a_span_and_a_count(telemetry):
    with pytest.raises(Violation) as caught:
        relay(telemetry.guard(), "a")()
    span = telemetry.span("invoke_agent a")
    assert span.attributes["hopguard.violation"] == "no_request"
    assert caught.value.trace_id == f"{span.context.trace_id:032x}"
    assert [point.value for point in telemetry.points("hopguard.violations")] == [1]


@pytest.mark.parametrize("result", [None, Handoff(), Handoff("b")])
def test_the_next_agent_in_a_loop_is_a_transfer_however_it_was_picked(telemetry, result):
    guard = telemetry.guard()
    a, b = relays(guard, "ab")
    with guard.request(TEXT):
        a(then=result), b()
    assert telemetry.span("handoff a -> b").attributes["hopguard.kind"] == "transfer"


def test_a_lone_agent_has_gone_no_depth(telemetry):
    guard = telemetry.guard()
    with guard.request(TEXT):
        relay(guard, "a")()
    assert telemetry.span("invoke_workflow agents").attributes["hopguard.depth"] == 0
