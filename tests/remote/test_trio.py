"""Fan-out and approvals under trio, and under anyio on either backend."""

import threading

import anyio
import pytest

from hopguard import Constraint, Guard, Handoff, HopLimitExceeded, ToolBlocked, current
from tests.watching import TEXT

pytestmark = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def agent(guard, name, seen, to=None):
    @guard.agent(name=name)
    async def run(task):
        await anyio.sleep(0)
        seen.append((current().path, current().context))
        return to and Handoff(to, task=task, context={"job": task.split()[-1]})

    return run


def test_each_task_is_a_branch(backend):
    guard, seen = Guard(max_hops=2), []
    plan, draft = agent(guard, "plan", seen), agent(guard, "draft", seen, "edit")
    edit = agent(guard, "edit", seen)

    async def job(n):
        for _ in range(n):
            await anyio.sleep(0)
        await edit((await draft(f"job {n}")).task)
        assert seen[-1][1] == {"job": str(n)}

    async def main():
        with guard.request(TEXT):
            await plan(TEXT)
            async with anyio.create_task_group() as group:
                for n in range(0, 40, 5):
                    group.start_soon(job, n)

    anyio.run(main, backend=backend)
    assert [path for path, _ in seen].count(("plan", "draft", "edit")) == 8


def test_a_loop_that_starts_each_agent_in_a_task_is_stopped(backend):
    guard, seen = Guard(max_hops=3, max_total_hops=6), []
    a, b = agent(guard, "a", seen, "b"), agent(guard, "b", seen, "a")

    async def main():
        with guard.request(TEXT):
            for one in [a, b] * 9:
                async with anyio.create_task_group() as group:
                    group.start_soon(one, "go")

    with pytest.raises(HopLimitExceeded, match="max_hops=3"):
        anyio.run(main, backend=backend)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("answer", [True, False, "late"])
def test_an_approval(backend, is_async, answer):
    over = threading.Event()

    def ask(call):
        return over.wait() if answer == "late" else answer

    async def ask_async(call):
        await (anyio.sleep_forever() if answer == "late" else anyio.sleep(0))
        return answer

    guard = Guard(
        max_hops=3,
        constraints=[Constraint("C1", "refund", unless_approved=True)],
        approver=ask_async if is_async else ask,
        approval_timeout=0.05 if answer == "late" else 60,
    )

    @guard.tool
    async def refund():
        return "refunded"

    async def main():
        with guard.request(TEXT):
            try:
                return await refund()
            except ToolBlocked as error:
                return str(error)
            finally:
                over.set()

    said = {True: "refunded", False: "approver refused", "late": "approval_timeout"}
    assert said[answer] in anyio.run(main, backend=backend)
