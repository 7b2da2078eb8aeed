"""Which of the handoffs that wait is taken by an agent as it starts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import create_model

from hopguard import Guard, Handoff, current
from tests.watching import TEXT, relay, relays


class TestWhichHandoffIsTaken:
    def setup_method(self):
        self.guard = Guard(max_hops=3)
        self.a, self.b = relays(self.guard, "ab")

    def offer(self, task, n):
        self.a(then=Handoff("b", task=task, context={"n": n}))

    def taken(self, task):
        return self.b(task, then=current).context.get("n")

    def test_the_one_whose_task_it_was_called_with(self):
        with self.guard.request(TEXT) as request:
            for n in (1, 12, 2):
                self.offer(f"order {n}", n)
            got = [self.taken(task) for task in ("Do order 12 now", "order 2", "order 1")]
        assert (got, request.hops) == ([12, 2, 1], 3)

    def test_an_exact_task_beats_one_that_it_holds(self):
        with self.guard.request(TEXT):
            self.offer("refund", 1), self.offer("refund it", 2)
            assert self.taken("refund it") == 2

    def test_no_context_rather_than_a_guess(self):
        with self.guard.request(TEXT) as request:
            self.offer("same", 1), self.offer("same", 2)
            assert [self.taken("same"), self.taken("same")] == [None, None]
        assert request.hops == 2

    def test_two_that_are_alike_are_no_guess(self):
        with self.guard.request(TEXT):
            self.offer("same", 1), self.offer("same", 1)
            assert self.taken("same") == 1

    def test_its_own_branch_then_the_nearest(self):
        def branch():
            self.offer("same", "own")
            return [self.taken("same") for _ in range(3)]

        with self.guard.request(TEXT), ThreadPoolExecutor(1) as pool:
            pool.submit(self.offer, "same", "sibling").result()
            self.offer("same", "parent")
            assert pool.submit(branch).result() == ["own", "parent", "sibling"]

    def test_a_child_before_a_grandchild(self):
        with self.guard.request(TEXT), ThreadPoolExecutor(2) as pool:
            pool.submit(lambda: pool.submit(self.offer, "same", "far").result()).result()
            pool.submit(self.offer, "same", "near").result()
            assert self.taken("same") == "near"

    def test_a_delegate_does_not_take_what_waits_for_the_loop(self):
        c = relay(self.guard, "c")
        with self.guard.request(TEXT):
            self.offer("x", 1)
            assert c(then=lambda: self.taken("x")) is None
            assert self.taken("x") == 1

    def test_a_task_may_open_the_prompt(self):
        with self.guard.request(TEXT):
            self.offer("order 1", 1), self.offer("order 12", 12)
            assert self.taken("order 12 now") == 12

    def test_a_delegates_handoff_waits_for_its_callers_next_call(self):
        boss = relay(self.guard, "boss")
        with self.guard.request(TEXT) as request:
            assert boss(then=lambda: (self.offer("x", 1), self.taken("x"))[1]) == 1
        assert request.hops == 2

    def test_the_only_one_is_no_guess_whatever_its_context_holds(self):
        with self.guard.request(TEXT), ThreadPoolExecutor(1) as pool:
            pool.submit(self.offer, "x", object).result()
            assert self.taken("reworded") is object

    @pytest.mark.parametrize(
        ("offered", "told", "running", "expected"),
        [
            ("order 1", "order 2", True, None),
            ("order 1", "order 2", False, 1),
            ("order 1", "Do order 1", True, 1),
            ("order 1", "", True, 1),
            ("", "order 2", True, 1),
        ],
    )
    def test_one_for_another_task_is_left_to_a_branch_that_still_runs(
        self, offered, told, running, expected
    ):
        async def sender(finish):
            self.offer(offered, 1)
            await finish.wait()

        async def main():
            with self.guard.request(TEXT):
                finish = asyncio.Event()
                task = asyncio.create_task(sender(finish))
                await asyncio.sleep(0)
                if not running:
                    finish.set()
                    await task
                taken = self.taken(told)
                finish.set()
                await task
            return taken

        assert asyncio.run(main()) == expected

    def test_a_running_parents_is_taken_even_if_it_was_reworded(self):
        async def child():
            return self.taken("reworded")

        async def parent():
            self.offer("order 1", 1)
            return await asyncio.create_task(child())

        async def main():
            with self.guard.request(TEXT):
                return await asyncio.create_task(parent())

        assert asyncio.run(main()) == 1

    def test_two_that_are_alike_are_no_guess_with_typed_input_either(self):
        self.guard.declare("b", input_type=create_model("Order", n=(int, ...)))
        with self.guard.request(TEXT):
            self.offer("same", 1), self.offer("same", 1)
            assert self.taken("same") == 1

    def test_one_that_a_finished_workflow_left_is_taken_even_if_it_was_reworded(self):
        with self.guard.request(TEXT):
            self.guard.workflow(lambda task: self.offer("order 1", 1))(TEXT)
            assert self.taken("reworded") == 1
