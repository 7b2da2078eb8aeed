"""A slip that a model can mend refuses only that step."""

import pickle
from contextlib import nullcontext, suppress

import pytest
from pydantic import BaseModel

from hopguard import (
    Budget,
    BudgetExceeded,
    ConfigurationError,
    Guard,
    Handoff,
    HopLimitExceeded,
    ToolBlocked,
    ToolLoopDetected,
    UnknownReceiver,
    Violation,
)
from tests.guard.styles import both_loops, every_style, in_style, run, tools
from tests.watching import RULES, TEXT, relay, relays


class Order(BaseModel):
    number: int


def refusal(call, *args, **kwargs):
    with pytest.raises(Violation) as caught:
        call(*args, **kwargs)
    return caught.value


@every_style
@pytest.mark.parametrize(
    ("slip", "rule", "told"),
    [
        (Handoff("biling"), "unknown_receiver", "You may hand to billing, or answer"),
        (Handoff("vault"), "route_refused", "You may hand to billing, or answer"),
        (Handoff("billing", context={"number": "x"}), "invalid_input", "number: Input should"),
    ],
)
def test_the_sender_is_told_and_tries_again(style, slip, rule, told):
    guard = Guard(max_hops=1, corrections=1)
    triage = in_style(style, guard.agent(name="triage"), lambda handoff: handoff)
    billing = relay(guard, "billing", input_type=Order)
    guard.declare("vault", accepts="none")
    with guard.request(TEXT) as request:
        error = refusal(triage, slip)
        assert request.hops == 0
        triage(Handoff("billing", context={"number": 7}))
        assert billing(then="done") == "done"
    assert (error.rule, error.outcome) == (rule, "corrected")
    assert told in str(error) and told not in error.summary
    assert (request.path, request.hops, request.violations) == (("triage", "billing"), 1, (error,))


@pytest.mark.parametrize("corrections", [0, 1, 3])
def test_the_violation_after_the_last_correction_trips(corrections):
    guard = Guard(max_hops=3, corrections=corrections)
    a = relay(guard, "a")
    with pytest.raises(UnknownReceiver) as caught, guard.request(TEXT) as request:
        for _ in range(9):
            refusal(a, then=Handoff("ghost"))
    assert [v.outcome for v in request.violations] == ["corrected"] * corrections + ["stopped"]
    assert caught.value is request.violations[-1]


@every_style
@pytest.mark.parametrize("limit", [{"max_hops": 0}, {"max_total_hops": 0}], ids=str)
def test_a_refused_delegate_never_runs_and_its_caller_answers(style, limit):
    guard, ran = Guard(**{"max_hops": 5, **limit}, corrections=1), []
    worker = in_style(style, guard.agent(name="worker"), ran.append)
    with guard.request(TEXT) as request:
        error = relay(guard, "boss")(then=lambda: refusal(worker, "job"))
    assert isinstance(error, HopLimitExceeded) and "Answer the user now" in str(error)
    assert (ran, request.hops) == ([], 0)


def test_a_ping_pong_is_told_to_answer():
    guard = Guard(max_hops=9, max_repeats=1, corrections=1)
    a, b = relays(guard, "ab")
    with guard.request(TEXT):
        a(then=Handoff("b")), b(then=Handoff("a"))
        error = refusal(a, then=Handoff("b"))
        assert a(then="done") == "done"
    assert (error.rule, error.outcome) == ("ping_pong", "corrected")
    assert "Answer the user now" in str(error)


@pytest.mark.parametrize("slip", [Handoff("ghost"), Handoff("b")], ids=["name", "input"])
def test_at_the_limit_nobody_is_told_to_try_again(slip):
    guard = Guard(max_hops=0, corrections=1)
    guard.declare("b", input_type=Order)
    with guard.request(TEXT):
        assert "Answer the user now" in str(refusal(relay(guard, "a"), then=slip))


def test_with_nobody_to_hand_to_the_sender_is_told_so():
    guard = Guard(max_hops=3, corrections=1, agents=["b"])
    with guard.request(TEXT):
        assert "anyone else" in str(refusal(relay(guard, "a", hands_to=[]), then=Handoff("b")))


@pytest.mark.parametrize(
    ("options", "told"),
    [({"max_tool_repeats": 1}, "already called"), ({"budget": Budget(tool_calls=1)}, "no tool")],
)
def test_a_refused_tool_call_is_corrected(options, told):
    guard = Guard(max_hops=1, corrections=1, **options)
    ran, look = tools(guard, "look")
    with guard.request(TEXT):
        look()
        error = refusal(look)
    assert (error.outcome, error.tool, ran) == ("corrected", "look", ["look"])
    assert told in str(error)


@pytest.mark.parametrize(
    "handoff",
    [
        Handoff("b", request="other words"),
        Handoff("b", constraints=[]),
        Handoff("ghost", constraints=[]),
    ],
)
def test_tampering_is_never_corrected(handoff):
    guard = Guard(max_hops=3, corrections=9, constraints=RULES)
    a, _ = relays(guard, "ab")
    with pytest.raises(Violation) as caught, guard.request(TEXT):
        refusal(a, then=handoff)
    assert caught.value.outcome == "stopped"


@pytest.mark.parametrize("budget", [Budget(tokens=1), Budget(model_calls=0)], ids=str)
def test_a_spent_model_budget_is_never_corrected(budget):
    guard = Guard(max_hops=3, corrections=9, budget=budget)
    with pytest.raises(BudgetExceeded), guard.request(TEXT):
        refusal(guard.count_model_call, 2)


def test_a_step_that_the_apps_loop_chose_is_never_corrected():
    guard = Guard(max_hops=0, corrections=9)
    a, b = relays(guard, "ab")
    with pytest.raises(HopLimitExceeded), guard.request(TEXT):
        a(), refusal(b)


def test_a_blocked_tool_spends_no_correction():
    guard = Guard(max_hops=1, corrections=1, constraints=RULES)
    _, drop = tools(guard, "drop_it")
    with guard.request(TEXT) as request:
        refusal(drop), refusal(relay(guard, "a"), then=Handoff("ghost"))
    assert [v.outcome for v in request.violations] == ["blocked", "corrected"]
    assert isinstance(request.violations[0], ToolBlocked)


@pytest.mark.parametrize("in_agent", [True, False])
def test_the_refusals_of_one_model_turn_spend_one_correction(in_agent):
    guard = Guard(max_hops=1, corrections=1, budget=Budget(tool_calls=0))
    _, look = tools(guard, "look")

    def two_turns():
        for calls in (3, 1):
            guard.count_model_call()
            for n in range(calls):
                refusal(look, n)

    with pytest.raises(BudgetExceeded), guard.request(TEXT) as request:
        relay(guard, "a")(then=two_turns) if in_agent else two_turns()
    assert [v.outcome for v in request.violations] == ["corrected"] * 3 + ["stopped"]


@both_loops
def test_guard_run_ends_at_a_refused_handoff(how):
    guard, calls = Guard(max_hops=3, corrections=2), []
    guard.agent(lambda task: calls.append(task) or Handoff("ghost"), name="a")
    error = refusal(run, how, guard, "a", TEXT)
    assert (error.outcome, calls) == ("stopped", [TEXT])


@both_loops
@pytest.mark.parametrize("heeded", [True, False])
def test_under_guard_run_a_correction_that_reaches_no_model_is_a_stop(telemetry, how, heeded):
    guard = telemetry.guard(corrections=2, max_tool_repeats=1)
    _, look = tools(guard, "look")

    @guard.agent
    def a(task):
        with suppress(ToolLoopDetected) if heeded else nullcontext():
            look(), look()
        return "done"

    if heeded:
        assert run(how, guard, a, TEXT) == "done"
    else:
        assert "max_tool_repeats=1" in str(refusal(run, how, guard, a, TEXT))
    outcome = telemetry.span("invoke_workflow agents").attributes["hopguard.outcome"]
    counted = {point.attributes["outcome"] for point in telemetry.points("hopguard.violations")}
    assert outcome == ("corrected" if heeded else "stopped")
    assert counted == {"corrected", outcome}


def test_observing_corrects_nothing():
    guard = Guard(max_hops=0, corrections=1, mode="observe")
    a, b = relays(guard, "ab")
    with guard.request(TEXT) as request:
        a(then=b)
    assert [(v.outcome, "max_hops=0" in str(v)) for v in request.violations] == [("observed", True)]


def test_a_pickle_keeps_the_outcome():
    guard = Guard(max_hops=1, corrections=1)
    with guard.request(TEXT):
        error = refusal(relay(guard, "a"), then=Handoff("ghost"))
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.outcome) == (UnknownReceiver, str(error), "corrected")


async def awaited(violation):
    return "text"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("corrections", value) for value in (-1, True, 1.0, None)),
        *(("max_tool_repeats", value) for value in (0, "4")),
        *(("repeatable", value) for value in ("sleep", [7], None)),
        *(("budget", value) for value in (5, {"tokens": 5})),
        *(("fallback_message", value) for value in (7, awaited)),
        ("inherit_tools", "yes"),
    ],
)
def test_a_wrong_option_is_refused_at_once(option, value):
    with pytest.raises(ConfigurationError, match=f"`{option}` must be"):
        Guard(max_hops=1, **{option: value})
