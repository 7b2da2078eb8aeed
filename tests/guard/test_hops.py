import asyncio
import threading
from collections import UserString
from concurrent.futures import ThreadPoolExecutor

import pytest

from hopguard import Guard, Handoff, HopLimitExceeded, UnknownReceiver, current
from tests.watching import TEXT, relay, relays


def test_a_returned_handoff_is_checked_as_it_returns_and_counted_once():
    guard = Guard(max_hops=1)
    a, b = relays(guard, "ab")
    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT) as request:
        a(then=Handoff("b"))
        assert (request.hops, request.path) == (1, ("a",))
        b(then=Handoff("a"))
    error = caught.value
    assert (request.hops, request.path, request.violations) == (1, ("a", "b"), (error,))
    assert (error.rule, error.sender, error.receiver) == ("hop_limit", "b", "a")
    assert (error.hop, error.path, error.ping_pong) == (2, ("a", "b", "a"), True)
    for words in ("'b' to 'a'", "max_hops=1", "Path: a > b > a.", "possible ping-pong"):
        assert words in str(error)


def test_a_long_chain_of_new_agents_is_no_ping_pong():
    guard = Guard(max_hops=1)
    a, b, c = relays(guard, "abc")
    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT):
        a(), b(), c()
    assert "ping-pong" not in str(caught.value) and not caught.value.ping_pong


def test_no_hop_at_all_may_be_allowed():
    guard = Guard(max_hops=0)
    a, b = relays(guard, "ab")
    with pytest.raises(HopLimitExceeded), guard.request(TEXT) as request:
        a(), a(), b()
    assert request.hops == 0


def test_the_same_agent_again_is_a_step_and_keeps_its_package():
    guard = Guard(max_hops=1)
    a, b = relays(guard, "ab")
    with guard.request(TEXT) as request:
        a(then=Handoff("b", "why", "what", {"order": 7}))
        with pytest.raises(ZeroDivisionError):
            b(then=lambda: 1 / 0)
        packages = [b(then=current) for _ in range(200)]
    assert request.hops == 1
    assert {(p.sender, p.reason, p.task, p.context["order"], p.hop) for p in packages} == {
        ("a", "why", "what", 7, 1)
    }


def test_a_handoff_to_itself_is_a_hop():
    guard = Guard(max_hops=2)
    a = relay(guard, "a")
    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT):
        for _ in range(3):
            a(then=Handoff("a"))
    assert caught.value.path == ("a",) * 4


def test_a_supervisor_is_never_past_hop_one_and_spends_the_total():
    guard = Guard(max_hops=1)
    boss, workers = relay(guard, "boss"), relays(guard, "0123456789")
    with guard.request(TEXT) as request:
        packages = boss(then=lambda: [worker(then=current) for worker in workers])
    assert [p.path for p in packages] == [("boss", name) for name in "0123456789"]
    assert (request.hops, request.path) == (10, ("boss", "0"))


@pytest.mark.parametrize(
    ("options", "total"), [({}, 100), ({"max_hops": 150}, 150), ({"max_total_hops": 4}, 4)]
)
def test_the_total_bounds_a_supervisor(options, total):
    guard = Guard(**{"max_hops": 1, **options})
    boss, worker = relays(guard, ["boss", "worker"])
    with (
        pytest.raises(HopLimitExceeded, match=f"max_total_hops={total}") as caught,
        guard.request(TEXT) as request,
    ):
        boss(then=lambda: [worker() for _ in range(1000)])
    assert (request.hops, caught.value.ping_pong) == (total, False)


def test_recursion_is_bounded():
    guard = Guard(max_hops=5)

    @guard.agent
    def deep(task):
        return deep(task)

    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT):
        deep(TEXT)
    assert caught.value.hop == 6


def test_a_loop_of_new_tasks_is_bounded_by_the_total_alone():
    guard = Guard(max_hops=1, max_total_hops=7)
    a, b = relays(guard, "ab")

    async def main():
        for agent in (a, b) * 10:
            await asyncio.to_thread(agent)

    with (
        pytest.raises(HopLimitExceeded, match="max_total_hops=7") as caught,
        guard.request(TEXT) as request,
    ):
        asyncio.run(main())
    assert (request.hops, caught.value.sender, caught.value.receiver) == (7, None, "a")


def test_returned_handoffs_keep_their_count_across_new_tasks():
    guard = Guard(max_hops=3)
    a, b = relays(guard, "ab")
    with (
        pytest.raises(HopLimitExceeded) as caught,
        guard.request(TEXT),
        ThreadPoolExecutor() as pool,
    ):
        for agent, other in [(a, "b"), (b, "a")] * 3:
            pool.submit(agent, then=Handoff(other)).result()
    assert caught.value.path == tuple("ababa")


def async_agents(guard, names):
    def make(name):
        @guard.agent(name=name)
        async def agent(task="", wait=0):
            for _ in range(wait):
                await asyncio.sleep(0)
            return current().path

        return agent

    return [make(name) for name in names]


@pytest.mark.parametrize(
    "call", [lambda c: c, lambda c: asyncio.wait_for(c, 5), asyncio.ensure_future, asyncio.shield]
)
def test_a_coroutine_belongs_to_the_branch_where_it_was_called(call):
    guard = Guard(max_hops=3)
    a, b = async_agents(guard, "ab")

    async def main():
        async with guard.request(TEXT):
            return [await call(agent()) for agent in (a, b, a)]

    assert asyncio.run(main())[-1] == tuple("aba")


@pytest.mark.parametrize("waits", [(0, 0, 0), (5, 1, 0), (0, 1, 5)])
def test_overlapping_calls_start_together_and_only_the_first_moves_on(waits):
    guard = Guard(max_hops=2)
    a, x, y, z, end = async_agents(guard, "axyze")

    async def main():
        async with guard.request(TEXT):
            await a()
            paths = await asyncio.gather(
                *(f(wait=n) for f, n in zip((x, y, z), waits, strict=True))
            )
            return [*paths, await end()]

    assert ["".join(path) for path in asyncio.run(main())] == ["ax", "ay", "az", "axe"]


def test_the_first_call_leads_even_if_it_starts_second():
    guard = Guard(max_hops=2)
    x, y, end = async_agents(guard, "xye")

    async def main():
        async with guard.request(TEXT):
            first, second = x(wait=1), y(wait=2)
            await asyncio.gather(second, first)
            return await end()

    assert asyncio.run(main()) == ("x", "e")


def test_a_coroutine_that_never_runs_is_no_hop_and_blocks_nothing():
    guard = Guard(max_hops=3)
    a, b, c = async_agents(guard, "abc")

    async def main():
        async with guard.request(TEXT) as request:
            a().close()
            await b()
            return await c(), request.hops

    assert asyncio.run(main()) == (("b", "c"), 1)


def test_a_task_starts_from_where_its_parent_stood():
    guard = Guard(max_hops=3)
    a, b, c, side = async_agents(guard, "abcs")

    async def main():
        async def later():
            await go.wait()
            return await side()

        go = asyncio.Event()
        async with guard.request(TEXT):
            early = asyncio.create_task(later())
            await a()
            late = asyncio.create_task(later())
            await b()
            go.set()
            return await early, await late, await c()

    assert ["".join(path) for path in asyncio.run(main())] == ["s", "as", "abc"]


def test_an_unknown_receiver_is_named_with_its_sender_reason_and_closest_name():
    guard = Guard(max_hops=3, agents=["remote_*"])
    triage, _ = relays(guard, ["triage", "billing"])
    with pytest.raises(KeyError) as caught, guard.request(TEXT) as request:
        triage(then=Handoff("remote_1"))
        triage(then=Handoff("biling", reason="a refund"))
    assert isinstance(caught.value, UnknownReceiver) and request.hops == 1
    for words in ("'triage' to 'biling'", "'a refund'", "Did you mean 'billing'?"):
        assert words in str(caught.value)


@pytest.mark.parametrize("first", [True, False])
def test_a_made_up_name_is_refused_when_it_starts(first):
    guard, ran = Guard(max_hops=3, agents=["a"]), []
    serve = guard.agent(lambda name, task: ran.append(name), name_from="name")
    with pytest.raises(UnknownReceiver) as caught, guard.request(TEXT):
        if not first:
            serve("a", "")
        serve("ghost", "")
    assert (caught.value.receiver, "ghost" in ran) == ("ghost", False)


def test_a_handoff_with_no_receiver_counts_when_the_next_agent_starts():
    guard = Guard(max_hops=1)
    a, b = relays(guard, "ab")
    with guard.request(TEXT) as request:
        a(then=Handoff(reason="why", context={"n": 1}))
        assert request.hops == 0
        package = b(then=current)
    assert (request.hops, package.sender, package.reason, package.context) == (
        1,
        "a",
        "why",
        {"n": 1},
    )


def test_an_entry_has_no_sender_and_a_bare_handoff_no_words():
    guard = Guard(max_hops=1)
    a, b = relays(guard, "ab")
    with guard.request(TEXT):
        assert a(then=current).sender is None
        a(then=Handoff("b"))
        package = b(then=current)
    assert (package.sender, package.reason, package.task, package.context) == ("a", "", "", {})


def test_a_receiver_may_be_any_object_that_prints_as_its_name():
    guard = Guard(max_hops=1)
    a, b = relays(guard, "ab")
    with guard.request(TEXT):
        a(then=Handoff(UserString("b"), task="yours"))
        assert b(then=current).task == "yours"


def test_an_entry_past_the_total_is_no_ping_pong():
    guard = Guard(max_hops=0, max_total_hops=0)
    a, b = relays(guard, "ab")
    with (
        pytest.raises(HopLimitExceeded) as caught,
        guard.request(TEXT),
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(a).result()
        b()
    error = caught.value
    assert (error.sender, error.receiver, error.hop, error.path) == (None, "b", 0, ("b",))
    assert error.ping_pong is False


def test_an_observed_entry_past_the_total_is_still_counted():
    guard = Guard(max_hops=0, max_total_hops=1, mode="observe")
    a = relay(guard, "a")
    with guard.request(TEXT) as request, ThreadPoolExecutor() as pool:
        for _ in range(4):
            pool.submit(a).result()
    assert (request.hops, len(request.violations)) == (3, 1)


def test_an_unknown_receiver_outranks_other_faults_and_its_name_is_cut_short():
    guard = Guard(max_hops=1)
    with pytest.raises(UnknownReceiver) as caught, guard.request(TEXT):
        relay(guard, "a")(then=Handoff("x" * 5000, request="Other words."))
    assert f"'{'x' * 79}…'" in str(caught.value)


def test_a_message_shows_the_last_twenty_names_of_a_path():
    guard = Guard(max_hops=25)
    names = [f"n{n}" for n in range(27)]
    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT):
        for agent in relays(guard, names):
            agent()
    assert f"Path: ... > {' > '.join(names[-20:])}." in str(caught.value)


def test_a_workflow_joins_while_the_caller_of_the_agent_that_began_it_runs():
    guard, ended = Guard(max_hops=3), threading.Event()
    a, b, c = relays(guard, "abc")
    flow = guard.workflow(lambda task: c(then=current).request)

    def boss():
        job = b(then=lambda: pool.submit(lambda: ended.wait(30) and flow("A narrower job.")))
        ended.set()
        return job.result()

    with guard.request(TEXT), ThreadPoolExecutor(1) as pool:
        assert a(then=boss) == TEXT
