"""Orders of events that random runs reach too seldom to be left to them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import pytest
from opentelemetry.sdk.trace import TracerProvider

import hopguard
from hopguard import Guard, Handoff, HopLimitExceeded, PingPongDetected
from tests.watching import TEXT, relay, relays


def path():
    return hopguard.current().path


@pytest.mark.parametrize("tracers", [None, TracerProvider(shutdown_on_exit=False)])
def test_hops_made_inside_a_tool_count_for_a_later_branch(tracers):
    guard = Guard(max_hops=1, tracer_provider=tracers)
    a, b, c = relays(guard, "abc")
    consult = guard.tool(lambda: (a(), b()), name="consult")
    with pytest.raises(HopLimitExceeded), ThreadPoolExecutor() as pool, guard.request(TEXT):
        consult()
        pool.submit(c)


def test_a_queued_submission_starts_from_where_it_was_submitted():
    guard = Guard(max_hops=3)
    b, finished = relay(guard, "b"), Event()

    @guard.agent(hands_to=[])
    async def moderate(task):
        await asyncio.sleep(0)

    async def main():
        with ThreadPoolExecutor(1) as pool, guard.request(TEXT):
            moderating = asyncio.create_task(moderate(TEXT))
            pool.submit(finished.wait, 30)
            queued = pool.submit(b, then=path)
            await moderating
            finished.set()
            return queued.result()

    assert asyncio.run(main()) == ("b",)


def test_a_context_that_may_have_been_for_an_earlier_call_is_not_given():
    guard = Guard(max_hops=9)
    a, b = relays(guard, "ab")
    with guard.request(TEXT):
        a(then=Handoff("b", context={"order": 1}))
        a(then=Handoff("b", context={"order": 2}))
        packages = [b(then=hopguard.current)]
        a(then=Handoff("b", context={"order": 3}))
        packages += [b(then=hopguard.current), b(then=hopguard.current)]
    assert [package.context for package in packages] == [{}] * 3


def test_a_retry_after_a_timeout_is_no_repeat():
    guard = Guard(max_hops=1, max_repeats=1)

    @guard.agent
    async def worker(task):
        await asyncio.Event().wait()

    @guard.agent
    async def boss(task):
        for _ in range(3):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(worker("Look it up."), 0.001)
        return "gave up"

    assert asyncio.run(guard.arun(boss, TEXT)) == "gave up"


def test_other_objects_of_one_class_are_no_repeat_and_the_same_object_is():
    guard = Guard(max_hops=1, max_repeats=2)
    chair = relay(guard, "chair")

    class Judge:
        @guard.agent
        def vote(self, task):
            return "aye"

    with guard.request(TEXT):
        assert chair(then=lambda: [Judge().vote("Fair?") for _ in range(3)]) == ["aye"] * 3
    with pytest.raises(PingPongDetected), guard.request(TEXT):
        chair(then=lambda: [judge.vote("Fair?") for judge in [Judge()] * 3])
