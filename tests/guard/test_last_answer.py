"""``fallback_message`` under ``guard.run``, and ``Violation.partial``."""

import asyncio
import pickle
import re
from contextlib import suppress

import pytest

from hopguard import Budget, Guard, Handoff, HopLimitExceeded, UnknownReceiver, Violation
from tests.guard.styles import both_loops, finished, run, tools
from tests.watching import TEXT, relay, relays

SORRY = "Sorry, I could not finish."
DRAFT = "Your card 4111 is on file."


def bouncing(guard):
    guard.agent(lambda task: Handoff("b"), name="a")
    guard.agent(lambda task: Handoff("a"), name="b")
    return guard


@both_loops
@pytest.mark.parametrize("corrections", [0, 2])
@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"max_hops": 2}, "hop_limit"),
        ({"max_repeats": 1}, "ping_pong"),
        ({"max_tool_repeats": 1}, "tool_loop"),
        ({"budget": Budget(tool_calls=2)}, "budget"),
        ({"budget": Budget(model_calls=2)}, "budget"),
    ],
    ids=str,
)
def test_a_stopped_loop_ends_with_the_text(telemetry, how, corrections, options, rule):
    guard = telemetry.guard(
        **{"max_hops": 9, **options}, corrections=corrections, fallback_message=SORRY
    )
    _, look = tools(guard, "look")

    def work(receiver):
        guard.count_model_call()
        if rule != "ping_pong":
            look()
        return Handoff(receiver)

    guard.agent(lambda task: work("b"), name="a")
    guard.agent(lambda task: work("a"), name="b")
    assert run(how, guard, "a", TEXT) == SORRY
    noted = telemetry.span("invoke_workflow agents").attributes
    assert (noted["hopguard.violation"], noted["hopguard.outcome"]) == (rule, "fallback")
    assert "stopped" not in {
        p.attributes["outcome"] for p in telemetry.points("hopguard.violations")
    }
    assert telemetry.unfinished == 0


@both_loops
def test_a_healthy_run_keeps_its_result_and_its_own_error(how):
    guard = Guard(max_hops=1, fallback_message=SORRY)
    assert run(how, guard, guard.agent(lambda task: "done", name="a"), TEXT) == "done"
    with pytest.raises(ZeroDivisionError):
        run(how, guard, guard.agent(lambda task: 1 / 0, name="b"), TEXT)


def test_other_violations_are_raised():
    guard = Guard(max_hops=3, fallback_message=SORRY)
    with pytest.raises(UnknownReceiver) as caught:
        guard.run(guard.agent(lambda task: Handoff("ghost"), name="a"), TEXT)
    assert caught.value.outcome == "stopped"


def test_a_function_is_asked_once_and_sees_the_last_text():
    seen = []
    guard = Guard(max_hops=1, fallback_message=lambda stop: seen.append(stop) or stop.partial)
    writer = relay(guard, "writer")
    guard.agent(lambda task: writer(then=DRAFT) and Handoff("b"), name="a")
    guard.agent(lambda task: Handoff("a"), name="b")
    assert guard.run("a", TEXT) == DRAFT
    assert [(stop.rule, stop.outcome) for stop in seen] == [("hop_limit", "fallback")]


@both_loops
@pytest.mark.parametrize("message", [lambda stop: 1 / 0, lambda stop: None])
def test_a_function_that_gives_no_text_leaves_a_plain_stop(telemetry, caplog, how, message):
    guard = bouncing(telemetry.guard(fallback_message=message))
    with pytest.raises(HopLimitExceeded) as caught:
        run(how, guard, "a", TEXT)
    assert caught.value.outcome == "stopped" and "fallback_message" in caplog.text
    assert "stopped" in {p.attributes["outcome"] for p in telemetry.points("hopguard.violations")}


@both_loops
def test_an_enclosing_request_stays_stopped_and_leaving_it_raises_nothing(how):
    guard = bouncing(Guard(max_hops=3, fallback_message=SORRY))
    ran, mail = tools(guard, "mail")
    with guard.request(TEXT):
        assert run(how, guard, "a", TEXT) == SORRY
        for later in (mail, relay(guard, "c"), lambda: run(how, guard, "a", TEXT)):
            with pytest.raises(HopLimitExceeded):
                later()
    assert ran == []


def test_only_the_outermost_run_answers():
    guard, got = bouncing(Guard(max_hops=3, fallback_message=SORRY)), []
    boss = guard.agent(lambda task: got.append(guard.run("a", "a job")), name="boss")
    assert (guard.run(boss, TEXT), got) == (SORRY, [])


@pytest.mark.parametrize("wraps", [False, True])
def test_a_stop_that_an_agent_hides_still_ends_in_the_text(wraps):
    guard = Guard(max_hops=0, fallback_message=SORRY)
    worker = relay(guard, "worker")

    @guard.agent
    def boss(task):
        with suppress(Violation):
            worker()
        return 1 / 0 if wraps else "all is well"

    assert guard.run(boss, TEXT) == SORRY


def test_the_apps_own_loop_gets_the_violation():
    guard = Guard(max_hops=0, fallback_message=SORRY)
    a, b = relays(guard, "ab")
    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT):
        guard.run(a, TEXT), b()
    assert caught.value.outcome == "stopped"


def test_the_fallback_agent_comes_first_and_the_text_after_it():
    guard = Guard(max_hops=1, fallback="desk", fallback_message=SORRY, budget=Budget(tool_calls=1))
    _, look = tools(bouncing(guard), "look")
    guard.agent(lambda task: [look(n) for n in range(int(task[0]))] and "helped", name="desk")
    assert (guard.run("a", "1 call"), guard.run("a", "2 calls")) == ("helped", SORRY)


def test_each_of_many_users_gets_an_answer():
    guard = bouncing(Guard(max_hops=3, fallback_message=SORRY))

    async def serve():
        return await asyncio.gather(*(guard.arun("a", f"user {n}") for n in range(5)))

    assert asyncio.run(serve()) == [SORRY] * 5


def test_an_observing_loop_that_must_end_gives_the_text():
    seen = []
    guard = Guard(max_hops=3, mode="observe", fallback_message=SORRY, on_violation=seen.append)
    assert bouncing(guard).run("a", TEXT) == SORRY
    assert [violation.outcome for violation in seen] == ["observed"]


def plain():
    return DRAFT


async def coroutine():
    return DRAFT


def generator():
    yield from DRAFT.partition(" ")


async def async_generator():
    for chunk in generator():
        yield chunk


@pytest.mark.parametrize("writer", [plain, coroutine, generator, async_generator])
def test_partial_is_the_last_text_and_goes_nowhere_else(telemetry, caplog, writer):
    guard = telemetry.guard(max_hops=2)
    a, b = relays(guard, "ab")
    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT):
        a(then="an older text")
        finished(guard.agent(writer)())
        b(then=Handoff("a"))
    error = caught.value
    assert error.partial == DRAFT and pickle.loads(pickle.dumps(error)).partial is None
    shown = [caplog.text, repr(error), error.summary, *(s.to_json() for s in telemetry.spans)]
    assert not re.search(r"\b4111\b", " ".join(shown))  # an ID or a time may hold those digits
    assert not re.search(rb"\b4111\b", pickle.dumps(error))


def test_partial_is_none_with_no_text_and_never_another_requests():
    guard = bouncing(Guard(max_hops=1))
    guard.run(guard.agent(lambda task: DRAFT, name="writer"), TEXT)
    with pytest.raises(HopLimitExceeded) as caught:
        guard.run("a", TEXT)
    assert caught.value.partial is None
