"""``Budget``, ``guard.count_model_call``, and what a trace says that a run has used."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest

from hopguard import Budget, BudgetExceeded, ConfigurationError, Guard, NoRequest
from tests.guard.clocks import Clock
from tests.guard.styles import every_style, tools
from tests.watching import RULES, TEXT, relay, relays

ASK_FIRST = [{"id": "ASK", "forbids": "refund", "unless_approved": True}]


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def budgeted(*, options=(), **budget):
    return Guard(max_hops=3, budget=Budget(**budget), **dict(options))


@every_style
def test_tool_calls_are_counted_over_all_agents(style):
    guard = budgeted(tool_calls=2)
    ran, look = tools(guard, "look", style=style)
    a, b = relays(guard, "ab")
    with guard.request(TEXT):
        a(then=look), b(then=look), a()
    with pytest.raises(BudgetExceeded, match="tool_calls=2") as caught, guard.request(TEXT):
        a(then=look), b(then=look), a(then=look)
    assert (caught.value.rule, caught.value.tool, len(ran)) == ("budget", "look", 4)


def test_a_blocked_call_spends_nothing_and_a_failed_one_does():
    guard = budgeted(tool_calls=1, options={"constraints": RULES})
    ran, drop, look = tools(guard, "drop_it", "look")
    with pytest.raises(BudgetExceeded), guard.request(TEXT):
        for call in (drop, drop, look, look):
            with suppress(OSError):
                call("fail")
    assert ran == ["look"]


@pytest.mark.parametrize(("name", "limit"), [("model_calls", 3), ("tokens", 30)])
def test_model_calls_and_tokens_may_reach_their_budget_and_not_pass_it(name, limit):
    guard = budgeted(**{name: limit})
    ran, look = tools(guard, "look")

    def turns(count):
        with guard.request(TEXT):
            for _ in range(count):
                guard.count_model_call(tokens=10), look()

    turns(3)
    with pytest.raises(BudgetExceeded, match=f"{name}={limit}"):
        turns(9)
    assert len(ran) == 6


@pytest.mark.parametrize("step", ["tool", "agent", "model"])
def test_time_stops_the_next_call_and_never_the_running_one(clock, step):
    guard = budgeted(seconds=10)
    slow = guard.tool(lambda seconds: clock.advance(seconds) or "done", name="slow")
    steps = {"tool": lambda: slow(0), "agent": relay(guard, "a"), "model": guard.count_model_call}
    with guard.request(TEXT):
        slow(9), steps[step]()
        assert slow(99) == "done"
    with pytest.raises(BudgetExceeded, match="seconds=10"), guard.request(TEXT):
        slow(11), steps[step]()


def test_threads_never_overspend():
    guard, together = budgeted(tool_calls=50), threading.Barrier(8)
    ran, look = tools(guard, "look")

    def work(_):
        together.wait(20)
        with suppress(BudgetExceeded):
            for n in range(50):
                look(n)

    with pytest.raises(BudgetExceeded), guard.request(TEXT), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(ran) == 50


def test_calls_that_wait_for_approval_together_never_overspend():
    async def approver(question):
        await asyncio.sleep(0)
        return True

    guard = budgeted(tool_calls=2, options={"constraints": ASK_FIRST, "approver": approver})
    ran = []

    @guard.tool
    async def refund(order):
        ran.append(order)

    async def main():
        async with guard.request(TEXT):
            await asyncio.gather(*map(refund, range(9)), return_exceptions=True)

    with pytest.raises(BudgetExceeded):
        asyncio.run(main())
    assert len(ran) == 2


@every_style
@pytest.mark.parametrize("in_agent", [True, False])
def test_the_clock_stands_still_for_an_approval(clock, style, in_agent):
    options = {"constraints": ASK_FIRST, "approver": lambda _: clock.advance(100) or True}
    guard = budgeted(seconds=10, options=options)
    ran, refund = tools(guard, "refund", style=style)
    boss, worker = relays(guard, ["boss", "worker"])
    delegate = guard.tool(lambda: worker(then=refund), name="delegate")
    with pytest.raises(BudgetExceeded), guard.request(TEXT):
        for _ in range(9):
            boss(then=delegate) if in_agent else refund()
            clock.advance(6)
    assert len(ran) == 2


@pytest.mark.parametrize("in_agent", [True, False])
def test_the_clock_stands_still_for_an_approval_inside_another_tool(clock, in_agent):
    options = {"constraints": ASK_FIRST, "approver": lambda _: clock.advance(100) or True}
    guard = budgeted(seconds=10, options=options)
    ran, refund = tools(guard, "refund")
    cancel = guard.tool(lambda: refund(), name="cancel_order")
    with guard.request(TEXT):
        relay(guard, "a")(then=cancel) if in_agent else cancel()
    assert ran == ["refund"]


@pytest.mark.parametrize("kind", ["agent", "tool"])
def test_the_clock_runs_while_another_branch_works(clock, kind):
    async def approver(question):
        clock.advance(100)
        answered.set()
        return True

    guard = budgeted(seconds=10, options={"constraints": ASK_FIRST, "approver": approver})
    answered = asyncio.Event()

    @guard.tool
    async def refund():
        raise AssertionError

    @getattr(guard, kind)
    async def busy():
        await answered.wait()

    @guard.agent
    async def boss(task):
        await asyncio.gather(busy(), refund())

    with pytest.raises(BudgetExceeded):
        asyncio.run(guard.arun(boss, TEXT))


def test_runs_in_child_tasks_keep_their_own_hops_and_draw_on_the_budget():
    guard = budgeted(tool_calls=3)
    ran, look = tools(guard, "look")
    worker = guard.agent(lambda task: look() or task, name="worker")

    async def job(n):
        return await guard.arun(worker, f"job {n}")

    async def main():
        async with guard.request(TEXT) as request:
            results = await asyncio.gather(*map(job, range(5)), return_exceptions=True)
        return request, results

    request, results = asyncio.run(main())
    assert results[:3] == ["job 0", "job 1", "job 2"] and (request.hops, len(ran)) == (0, 3)
    assert [type(result) for result in results[3:]] == [BudgetExceeded] * 2


def test_a_request_that_the_app_opens_has_its_own_budget():
    guard = budgeted(tool_calls=1)
    _, look = tools(guard, "look")
    with guard.request(TEXT):
        look()
        with guard.request("another user"):
            look()


@pytest.mark.parametrize("field", ["tool_calls", "model_calls", "tokens", "seconds"])
def test_an_observed_budget_is_noted_once_and_stops_nothing(clock, field):
    guard = budgeted(**{field: 1}, options={"mode": "observe"})
    ran, look = tools(guard, "look")
    with guard.request(TEXT) as request:
        for _ in range(5):
            guard.count_model_call(1), look(), clock.advance(1)
    assert [(v.rule, v.outcome) for v in request.violations] == [("budget", "observed")]
    assert len(ran) == 5


@pytest.mark.parametrize(("tokens", "warnings"), [(0, 1), (5, 0)])
def test_a_token_budget_with_no_usage_warns_once(caplog, tokens, warnings):
    guard = budgeted(tokens=100)
    for _ in range(2):
        with guard.request(TEXT):
            guard.count_model_call(tokens), guard.count_model_call(tokens)
    assert caplog.text.count("reported no usage") == warnings


def test_spans_say_what_was_used_with_no_budget(telemetry):
    guard = telemetry.guard()
    _, look = tools(guard, "look")
    a, b = relays(guard, "ab")
    with guard.request(TEXT):
        guard.count_model_call(1), look()
        a(then=lambda: (guard.count_model_call(10), guard.count_model_call(20), b(then=look)))
    keys = [f"hopguard.{key}" for key in ("model_calls", "tool_calls", "tokens")]
    names = ["invoke_agent a", "invoke_agent b", "invoke_workflow agents"]
    used = [[telemetry.span(name).attributes[key] for key in keys] for name in names]
    assert used == [[2, 0, 30], [0, 1, 0], [3, 2, 31]]


@pytest.mark.parametrize("required", [True, False])
def test_counting_outside_a_request(required):
    with pytest.raises(NoRequest) if required else nullcontext():
        Guard(max_hops=1, require_request=required).count_model_call()


@pytest.mark.parametrize("value", [-1, True, "5", math.nan, math.inf])
@pytest.mark.parametrize("field", ["tool_calls", "model_calls", "tokens", "seconds"])
def test_a_wrong_budget_is_refused_at_once(field, value):
    with pytest.raises(ConfigurationError, match=field):
        Budget(**{field: value})


def test_tokens_are_whole_and_seconds_need_not_be():
    assert Budget(seconds=0.5).seconds == 0.5
    for wrong in (lambda: Budget(tokens=0.5), lambda: budgeted().count_model_call(-1)):
        with pytest.raises(ConfigurationError, match="tokens"):
            wrong()
