"""``max_tool_repeats``: the loops that it stops, and the work that it leaves alone."""

import asyncio
import gc
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from hopguard import Guard, ToolBlocked, ToolLoopDetected
from tests.guard.styles import every_style, tools
from tests.watching import RULES, TEXT, relay


@pytest.fixture
def guard():
    return Guard(max_hops=3, max_tool_repeats=2, repeatable=["get_*"], constraints=RULES)


def as_agent(guard, work, in_agent=True):
    with guard.request(TEXT) as request:
        relay(guard, "a")(then=work) if in_agent else work()
    return request


@every_style
def test_one_call_too_many_never_runs(guard, style):
    ran, look = tools(guard, "look", style=style)
    with pytest.raises(ToolLoopDetected, match="max_tool_repeats=2") as caught:
        as_agent(guard, lambda: [look("card 4111") for _ in range(9)])
    error = caught.value
    assert (error.rule, error.tool, error.sender, error.outcome) == (
        "tool_loop",
        "look",
        "a",
        "stopped",
    )
    assert len(ran) == 2 and not re.search(r"\b4111\b", str(vars(error)))


def test_two_calls_in_turn_are_a_loop(guard):
    ran, a, b = tools(guard, "a", "b")
    with pytest.raises(ToolLoopDetected):
        as_agent(guard, lambda: [(a(), b()) for _ in range(9)])
    assert "".join(ran) == "ababa"


@pytest.mark.parametrize(("name", "argument"), [("drop_it", 1), ("look", "fail")])
def test_blocked_and_failed_calls_count(guard, name, argument):
    _, tool = tools(guard, name)
    with pytest.raises(ToolLoopDetected), guard.request(TEXT):
        for _ in range(3):
            with suppress(ToolBlocked, OSError):
                tool(argument)


def test_neither_a_new_result_nor_another_way_to_pass_an_argument_hides_a_loop(guard):
    look = guard.tool(lambda order, filters: object(), name="look")
    with pytest.raises(ToolLoopDetected), guard.request(TEXT):
        look(7, {"a": 1, "b": 2}), look(7, filters={"b": 2, "a": 1})
        look(filters={"a": 1, "b": 2}, order=7)


def test_a_supervisor_that_sends_a_worker_to_make_the_same_call_is_a_loop(guard):
    ran, look = tools(guard, "look")
    worker = relay(guard, "worker")
    with pytest.raises(ToolLoopDetected, match="'worker'"):
        as_agent(guard, lambda: [worker(f"round {n}", look) for n in range(9)])
    assert len(ran) == 2


def test_a_tool_that_only_wraps_the_worker_does_not_hide_that_loop(guard):
    ran, look = tools(guard, "look")
    worker = relay(guard, "worker")
    ask_worker = guard.tool(lambda task: worker(task, look), name="ask_worker")
    with pytest.raises(ToolLoopDetected, match="'worker'"):
        as_agent(guard, lambda: [ask_worker(f"round {n}") for n in range(9)])
    assert len(ran) == 2


def test_a_poll_neither_counts_nor_clears(guard):
    ran, poll, look = tools(guard, "get_status", "look")
    with pytest.raises(ToolLoopDetected, match="'look'"):
        as_agent(guard, lambda: [(poll(n), look()) for n in range(9)])
    assert ran.count("look") == 2


HEALTHY = {
    "paging": lambda call, other, poll: [call(page=n) for n in range(50)],
    "a batch": lambda call, other, poll: [call({"order": n, "sum": 5}) for n in range(50)],
    "edit and test": lambda call, other, poll: [(call(n), other()) for n in range(50)],
    "a poll": lambda call, other, poll: [poll("job") for _ in range(50)],
    "no plain data": lambda call, other, poll: [(call(sys), other()) for _ in range(50)],
}


@every_style
@pytest.mark.parametrize("pattern", HEALTHY)
def test_healthy_work_is_untouched(guard, style, pattern):
    ran, *called = tools(guard, "call", "other", "get_status", style=style)
    assert as_agent(guard, lambda: HEALTHY[pattern](*called)).violations == ()
    assert len(ran) >= 50


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("workers", ["agents", "functions"])
@pytest.mark.parametrize("side_by_side", ["tasks", "threads"])
def test_five_workers_each_read_the_config(guard, counted, workers, side_by_side):
    ran, read = tools(guard, "read_config")

    def work(task):
        if counted:
            guard.count_model_call()
        read()

    worker = guard.agent(work) if workers == "agents" else work

    async def in_task():
        worker("job")

    async def tasks():
        await asyncio.gather(*(in_task() for _ in range(5)))

    def threads():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(worker, ["job"] * 5))

    as_agent(guard, threads if side_by_side == "threads" else lambda: asyncio.run(tasks()))
    assert len(ran) == 5


def test_five_agents_in_turn_each_read_the_config(guard):
    _, read = tools(guard, "read_config")
    assert as_agent(guard, lambda: [relay(guard, name)(then=read) for name in "vwxyz"]).hops == 5


@pytest.mark.parametrize("in_agent", [True, False])
@pytest.mark.parametrize("threaded", [True, False])
def test_the_equal_calls_of_one_model_turn_count_once(guard, in_agent, threaded):
    ran, look = tools(guard, "look")

    def work():
        with ThreadPoolExecutor(2) as pool:
            for _ in range(9):
                guard.count_model_call()
                list((pool.map if threaded else map)(look, [7] * 5))

    with pytest.raises(ToolLoopDetected):
        as_agent(guard, work, in_agent)
    assert len(ran) == 10


def test_equal_calls_that_are_gathered_count_once(guard):
    ran = []

    @guard.tool
    async def look():
        ran.append(1)

    @guard.agent
    async def a(task):
        for _ in range(9):
            await asyncio.gather(*(look() for _ in range(5)))

    with pytest.raises(ToolLoopDetected):
        asyncio.run(guard.arun(a, TEXT))
    assert len(ran) == 10


def test_the_same_method_of_another_object_is_another_call(guard):
    class Shop:
        @guard.tool
        def stock(self):
            pass

    as_agent(guard, lambda: [Shop().stock() for _ in range(9)])
    with pytest.raises(ToolLoopDetected):
        as_agent(guard, lambda: [shop.stock() for shop in [Shop()] * 3])


def test_each_request_counts_for_itself(guard):
    _, look = tools(guard, "look")
    for _ in range(3):
        as_agent(guard, lambda: (look(), look()))


@pytest.mark.parametrize(
    ("options", "seen"), [({}, []), ({"max_tool_repeats": 2, "mode": "observe"}, ["observed"])]
)
def test_off_or_observed_a_loop_runs_on(options, seen):
    guard = Guard(max_hops=1, **options)
    ran, look = tools(guard, "look")
    request = as_agent(guard, lambda: [look() for _ in range(9)])
    assert (len(ran), [v.outcome for v in request.violations]) == (9, seen)


def test_100_000_calls_keep_neither_memory_nor_arguments(guard):
    class Secret(str):
        pass

    look = guard.tool(lambda text: None, name="look")

    def blocks_after(numbers):
        for n in numbers:
            look(Secret(n))
        gc.collect()
        return sys.getallocatedblocks()

    def work():
        guard.count_model_call()
        before = blocks_after(range(10_000))
        assert blocks_after(range(10_000, 100_000)) - before < 1000
        look(last := Secret("card 4111"))
        last = weakref.ref(last)
        assert last() is None

    as_agent(guard, work)
