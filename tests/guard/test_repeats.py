"""The stop on saying the very same thing again: what is a repeat, and what is progress."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest

from hopguard import Guard, Handoff, HopLimitExceeded, PingPongDetected
from hopguard.adapters import Run
from tests.watching import TEXT, relays


class TestRepeats:
    def setup_method(self):
        self.guard = Guard(max_hops=50, max_repeats=2)
        self.a, self.b = relays(self.guard, "ab")
        self.tool = self.guard.tool(lambda: None, name="look")

    def bounce(self, rounds, handoff=lambda n: Handoff("b", "why", "what", {"k": 1}), between=None):
        with self.guard.request(TEXT) as request:
            for n in range(rounds):
                self.a(then=handoff(n))
                self.b(then=between)
        return request

    def test_the_third_of_the_same_is_stopped(self):
        assert self.bounce(2).hops == 3
        with pytest.raises(PingPongDetected, match="max_repeats=2") as caught:
            self.bounce(3)
        error = caught.value
        assert isinstance(error, HopLimitExceeded) and error.ping_pong
        assert (error.rule, error.sender, error.receiver, error.hop) == ("ping_pong", "a", "b", 5)

    @pytest.mark.parametrize(
        "handoff",
        [
            lambda n: Handoff("b", reason=str(n)),
            lambda n: Handoff("b", task=str(n)),
            lambda n: Handoff("b", context={"n": n}),
            lambda n: Handoff("b", context={"opaque": object}),
            lambda n: None,
        ],
    )
    def test_new_words_or_words_that_cannot_be_read_pass(self, handoff):
        assert self.bounce(10, handoff).hops == 19

    def test_the_order_of_keys_is_not_something_new(self):
        contexts = [{"x": 1, "y": 2}, {"y": 2, "x": 1}]
        with pytest.raises(PingPongDetected):
            self.bounce(3, lambda n: Handoff("b", context=contexts[n % 2]))

    def test_a_tool_run_is_progress_in_a_pool_too(self):
        with ThreadPoolExecutor() as pool:
            assert self.bounce(10, between=self.tool).hops == 19
            assert self.bounce(10, between=lambda: pool.submit(self.tool).result()).hops == 19

    def test_a_blocked_tool_is_no_progress(self):
        def blocked():
            with pytest.raises(PermissionError):
                self.tool()

        with (
            pytest.raises(PingPongDetected),
            self.guard.request(TEXT, constraints=[{"id": "C", "forbids": "look"}]),
        ):
            for _ in range(3):
                self.a(then=Handoff("b")), self.b(then=blocked)

    def test_the_stop_is_opt_in(self):
        self.guard = Guard(max_hops=50)
        self.a, self.b = relays(self.guard, "ab")
        assert self.bounce(10).hops == 19

    def test_the_same_delegation_is_stopped_however_it_is_spelt(self):
        with pytest.raises(PingPongDetected), self.guard.request(TEXT) as request:
            self.a(then=lambda: [self.b("x"), self.b(task="x"), self.b("x")])
        assert request.hops == 2

    def test_retries_and_calls_side_by_side_are_not_repeats(self):
        @self.guard.agent
        def flaky(task):
            raise OSError

        def retry():
            for _ in range(5):
                with pytest.raises(OSError):
                    flaky("x")
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.b, ["x"] * 5))

        @self.guard.agent
        async def voter(task):
            await asyncio.sleep(0)

        @self.guard.agent
        async def boss(task):
            await asyncio.gather(*(voter("x") for _ in range(5)))

        with self.guard.request(TEXT) as request:
            self.a(then=retry)
            asyncio.run(boss(""))
        assert (request.hops, request.violations) == (16, ())

    def test_a_handoff_with_no_receiver_is_a_repeat_too(self):
        assert self.bounce(2, lambda n: Handoff(task="same")).hops == 3
        with pytest.raises(PingPongDetected):
            self.bounce(3, lambda n: Handoff(task="same"))

    def test_delegations_with_new_words_pass(self):
        with self.guard.request(TEXT) as request:
            self.a(then=lambda: [self.b(f"order {n}") for n in range(5)])
        assert request.hops == 5

    def test_a_frameworks_delegations_pass_if_their_words_are_not_known(self):
        with self.guard.request(TEXT) as request:
            run = Run(self.guard, TEXT)
            run.open()
            boss = run.start_agent("a")
            for _ in range(5):
                run.start_agent("b", under=boss).end()
            run.close()
        assert request.hops == 5

    def test_an_agent_that_fails_may_make_its_delegations_again(self):
        with self.guard.request(TEXT) as request:
            for _ in range(5):
                with pytest.raises(ZeroDivisionError):
                    self.a(then=lambda: (self.b("x"), 1 / 0))
        assert request.hops == 5

    def test_a_failed_call_takes_back_only_itself(self):
        failures = [False, True, False, False]

        @self.guard.agent
        def flaky(task):
            if failures.pop(0):
                raise OSError

        def call_four_times():
            for _ in range(4):
                with suppress(OSError):
                    flaky("x")

        with pytest.raises(PingPongDetected), self.guard.request(TEXT):
            self.a(then=call_four_times)
        assert failures == [False]

    def test_a_tool_is_progress_however_far_below_and_beside_another(self):
        with ThreadPoolExecutor(2) as pool:

            def below(fn):
                return lambda: pool.submit(fn).result()

            assert self.bounce(5, between=below(below(self.tool))).hops == 9
            assert self.bounce(5, between=lambda: (self.tool(), below(self.tool)())).hops == 9

    @pytest.mark.parametrize("where", ["parent", "sibling"])
    def test_a_parents_tool_is_progress_and_a_siblings_is_not(self, where):
        async def look():
            for _ in range(6):
                self.b(then=self.tool)
                await asyncio.sleep(0)

        async def bounce():
            for _ in range(5):
                self.a(then=Handoff("b")), self.b()
                await asyncio.sleep(0)

        async def main():
            with self.guard.request(TEXT):
                bouncing = asyncio.create_task(bounce())
                try:
                    await (look() if where == "parent" else asyncio.create_task(look()))
                finally:
                    await bouncing

        with pytest.raises(PingPongDetected) if where == "sibling" else nullcontext():
            asyncio.run(main())

    def side_by_side(self, rounds, *jobs):
        @self.guard.agent
        async def worker(task, job):
            await asyncio.sleep(0)
            job()

        @self.guard.agent
        async def boss(task):
            for _ in range(rounds):
                self.a("plan")
                await asyncio.gather(*(worker("go", job) for job in jobs))

        with self.guard.request(TEXT) as request:
            asyncio.run(boss(""))
        return request.hops

    def test_workers_side_by_side_each_have_their_own_count(self):
        assert self.side_by_side(1, *[lambda: self.b("x")] * 4) == 9

    def test_any_workers_tool_is_progress_for_their_boss(self):
        assert self.side_by_side(4, lambda: None, self.tool) == 12
        with pytest.raises(PingPongDetected):
            self.side_by_side(4, lambda: None, lambda: None)


def test_a_repeated_delegation_is_labelled_though_no_edge_repeats(telemetry):
    guard = telemetry.guard(max_repeats=1)
    a, b = relays(guard, "ab")
    with pytest.raises(PingPongDetected), guard.request(TEXT):
        a(then=lambda: (b("x"), b("x")))
    hops = [span for span in telemetry.spans if span.name == "handoff a -> b"]
    assert [bool(span.attributes.get("hopguard.ping_pong")) for span in hops] == [False, True]
