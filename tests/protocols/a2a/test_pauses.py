"""A task that waits for input, and the message that resumes it."""

import pytest
from a2a.types import TaskState

from hopguard import Budget, BudgetExceeded, ToolBlocked
from tests.protocols.a2a.calling import BINDINGS, WORDS, ask, connect
from tests.protocols.a2a.serving import log
from tests.remote.team import NO_ERASING, make_guard

pytestmark = pytest.mark.anyio


async def paused_under_a_constraint(url, guard):
    async with connect(url, guard) as client:

        @guard.agent
        async def triage(task):
            return await ask(client, "pause")

        with guard.request(WORDS, constraints=[NO_ERASING]):
            return (await triage(WORDS)).task


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("style", ["blocking", "streamed"])
async def test_answering_a_task_goes_no_deeper(billing, style, binding):
    guard = make_guard(max_hops=1)
    async with connect(f"{billing}/agent", guard, style, binding) as client:

        @guard.agent
        async def triage(task):
            answer = await ask(client, "pause")
            assert (answer.state, answer.text) == (TaskState.TASK_STATE_INPUT_REQUIRED, "Which?")
            await ask(client, "pause", task=answer.task, text="order 7")
            return await ask(client, "look", task=answer.task, text="in full")

        with guard.request(WORDS) as request:
            answer = await triage(WORDS)
    assert answer.facts["input"] == f"{WORDS}\n\nin full"
    assert (request.hops, request.path) == (3, ("triage", "billing"))


async def test_what_a_task_spent_before_a_pause_counts_once(billing, tag):
    guard = make_guard(budget=Budget(tool_calls=4))
    async with connect(f"{billing}/agent", guard) as client:
        with pytest.raises(BudgetExceeded), guard.request(WORDS):
            task = None
            for _ in range(6):
                task = (await ask(client, "look", "pause", task=task, tag=tag)).task
    assert log(billing, tag).count("seen") == 4


async def test_a_new_request_resumes_under_the_tasks_constraints(billing):
    guard = make_guard()
    task = await paused_under_a_constraint(f"{billing}/agent", guard)
    async with connect(f"{billing}/agent", guard) as client:
        with guard.request("Yes."), pytest.raises(ToolBlocked):
            await ask(client, "erase", task=task)


@pytest.mark.parametrize(("first", "second"), [("agent", "agent"), ("replica1", "replica2")])
async def test_a_person_resumes_under_the_tasks_constraints(billing, tag, first, second):
    task = await paused_under_a_constraint(f"{billing}/{first}", make_guard())
    async with connect(f"{billing}/{second}") as person:
        answer = await ask(person, "look", "erase", task=task, tag=tag)
    assert "C1" in answer.text
    assert log(billing, tag) == ["ran", "seen"]


async def test_a_person_resumes_on_the_same_path_and_gets_no_callers_words(billing):
    task = await paused_under_a_constraint(f"{billing}/agent", make_guard())
    async with connect(f"{billing}/agent") as person:
        answer = await ask(person, task=task, text="Yes.")
    assert answer.facts["path"] == ["triage", "billing"]
    assert "ALL my orders" not in str(answer.facts)


async def test_a_persons_earlier_messages_are_the_earlier_turns(billing):
    async with connect(f"{billing}/agent") as person:
        task = (await ask(person, "pause", text=WORDS)).task
        facts = (await ask(person, "erase", task=task, text="Yes.")).facts
    assert [facts[key] for key in ("input", "request", "earlier")] == ["Yes.", "Yes.", [WORDS]]
