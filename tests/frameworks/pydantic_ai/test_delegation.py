"""The ways in which one agent comes to run another."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.capabilities import Hooks, ProcessHistory
from pydantic_ai.run import AgentRunResult

import hopguard
from hopguard import HopLimitExceeded, PingPongDetected, UnknownReceiver, instrument
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.words import assert_briefed
from hopguard.testing.conformance.world import REQUEST, RULE, Call, Say
from tests.frameworks.pydantic_ai.driver import arun, driver, run_once
from tests.frameworks.pydantic_ai.helpers import agent, scripted, watching

ASK = Call("ask", {"task": "Refund one."})


def boss_of(world, worker, **options):
    async def ask(task: str) -> str:
        return (await worker.run(task)).output

    return agent(world, "boss", tools=[ask], **options)


@pytest.mark.parametrize("style", driver.styles[1:3] + driver.styles[4:])
def test_a_delegate_that_was_not_instrumented_is_guarded_only_as_a_delegate(style):
    world = scripted(boss=[ASK], worker=[Call("delete_records"), Say("no"), Call("delete_records")])
    worker = agent(world, "worker", tools=[world.tools["delete_records"]])
    boss, (guard, hops) = agent(world, "boss"), watching()

    @boss.tool_plain
    async def ask(task: str) -> str:
        return (await arun(worker, task, style))[0]

    instrument(boss, guard).run_sync(REQUEST)
    assert (world.ran, [hop.path for hop in hops]) == ([], [("boss", "worker")])
    assert_briefed(world, "worker", REQUEST)
    worker.run_sync("Clean up.")
    assert world.ran_names == ["delete_records"]


def test_a_delegate_run_from_a_sync_tool_is_guarded():
    world, (guard, hops) = scripted(boss=[ASK], worker=[]), watching()
    worker = agent(world, "worker")

    def ask(task: str) -> str:
        return asyncio.run(worker.run(task)).output

    instrument(agent(world, "boss", tools=[ask]), guard).run_sync(REQUEST)
    assert len(hops) == 1
    assert_briefed(world, "worker", REQUEST)


def test_a_delegate_behind_a_decorated_function_is_counted_once():
    world, (guard, hops) = scripted(boss=[ASK], worker=[Call("delete_records")]), watching()
    inner = agent(world, "worker", tools=[world.tools["delete_records"]])

    @guard.agent
    async def worker(task: str) -> str:
        return (await inner.run(task)).output

    async def ask(task: str) -> str:
        return await worker(task)

    instrument(agent(world, "boss", tools=[ask]), guard).run_sync(REQUEST)
    assert (world.ran, len(hops)) == ([], 1)
    assert_briefed(world, "worker", REQUEST)


def test_a_delegate_under_another_guard_meets_both():
    world = scripted(boss=[ASK], worker=[Call("delete_records"), Call("read_records")])
    worker = agent(world, "worker", tools=list(world.tools.values()))
    instrument(worker, make_guard(name="other", constraints=[{"id": "X", "forbids": "read_*"}]))
    instrument(boss_of(world, worker), make_guard()).run_sync(REQUEST)
    assert (world.ran, len(world.seen_by("worker"))) == ([], 3)


def test_a_delegate_in_a_thread_pool_meets_both_of_its_callers_guards():
    calls = [Call("delete_records"), Call("read_records"), Call("refund", {"amount": 1})]
    world = scripted(boss=[ASK], worker=calls)
    worker = agent(world, "worker", tools=list(world.tools.values()))

    def ask(task: str) -> str:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: asyncio.run(worker.run(task))).result().output

    boss = instrument(agent(world, "boss", tools=[ask]), make_guard())
    other = make_guard(name="other", constraints=[{"id": "X", "forbids": "read_*"}])
    instrument(boss, other).run_sync(REQUEST)
    assert world.ran_names == ["refund"]


def test_an_agent_that_calls_itself_stops_at_the_limit():
    world = scripted(boss=lambda seen: ASK)
    boss = agent(world, "boss")

    @boss.tool_plain
    async def ask(task: str) -> str:
        return (await boss.run(task)).output

    with pytest.raises(HopLimitExceeded):
        instrument(boss, make_guard()).run_sync(REQUEST)
    assert len(world.seen) == 4


@pytest.mark.parametrize("hook", ["tool_execute_error", "run_error"])
@pytest.mark.parametrize("style", ["async", "stream"])
def test_an_error_hook_cannot_swallow_a_violation(hook, style):
    world = scripted(boss=lambda seen: ASK, worker=[])
    recover = {"tool_execute_error": "try again", "run_error": AgentRunResult("fine")}[hook]
    hooks = Hooks(**{hook: lambda ctx, **_: recover})
    boss = boss_of(world, agent(world, "worker"), capabilities=[hooks])
    with pytest.raises(HopLimitExceeded):
        run_once(instrument(boss, make_guard(max_hops=0)), REQUEST, style)
    assert len(world.seen) == 1


@pytest.mark.parametrize("repeats", [1, 2])
def test_the_same_task_side_by_side_is_no_repeat(repeats):
    world, (guard, hops) = scripted(boss=[[ASK] * 4], worker=[]), watching(max_repeats=repeats)
    instrument(boss_of(world, agent(world, "worker")), guard).run_sync(REQUEST)
    assert [hop.hop for hop in hops] == [1] * 4


def test_the_same_task_gathered_in_one_tool_is_no_repeat():
    world, (guard, hops) = scripted(boss=[ASK], worker=[]), watching(max_repeats=1)
    worker = agent(world, "worker")

    async def ask(task: str) -> int:
        return len(await asyncio.gather(*(worker.run(task) for _ in range(4))))

    instrument(agent(world, "boss", tools=[ask]), guard).run_sync(REQUEST)
    assert [hop.hop for hop in hops] == [1] * 4


def test_one_prompt_for_different_jobs_is_no_repeat():
    world = scripted(boss=[Call("ask", {"order": n}) for n in range(3)], worker=[])
    worker, (guard, hops) = agent(world, "worker"), watching(max_repeats=1)

    async def ask(order: int) -> str:
        await worker.run("Process the order.")
        for item in range(3):
            await worker.run("Process the item.", deps=item)
        return "ok"

    instrument(agent(world, "boss", tools=[ask]), guard).run_sync(REQUEST)
    assert len(hops) == 12


def test_deps_that_are_passed_down_do_not_hide_a_repeat():
    world = scripted(boss=lambda seen: ASK, worker=[])
    worker = agent(world, "worker")

    async def ask(ctx: RunContext, task: str) -> str:
        return (await worker.run(task, deps=ctx.deps, usage=ctx.usage)).output

    boss = instrument(agent(world, "boss", tools=[ask]), make_guard(max_repeats=2))
    with pytest.raises(PingPongDetected):
        boss.run_sync(REQUEST, deps=object())


def test_an_output_function_of_any_name_hands_off_and_may_take_control_back():
    world = scripted(boss=lambda seen: Call("final_result", {"task": "Yours."}), worker=[])
    worker = agent(world, "worker")

    async def escalate(task: str) -> str:
        raise ModelRetry((await worker.run(task)).output)

    boss = agent(world, "boss", output_type=escalate, retries=10)
    with pytest.raises(PingPongDetected):
        instrument(boss, make_guard(max_repeats=2)).run_sync(REQUEST)
    assert_briefed(world, "worker", REQUEST)


@pytest.mark.parametrize(
    ("called", "trips"), [("final_result_hand_off_to_shipping", True), ("hand_off_to_w", False)]
)
def test_only_a_hand_off_to_nobody_is_an_unknown_receiver(called, trips):
    world = scripted(boss=[Call(called)], w=[])
    worker = agent(world, "w")

    async def hand_off_to_w(task: str) -> str:
        return (await worker.run(task)).output

    boss = agent(world, "boss", output_type=[str, int, hand_off_to_w])
    instrument([boss, worker], make_guard())
    if trips:
        with pytest.raises(UnknownReceiver, match="shipping"):
            boss.run_sync(REQUEST)
    else:
        assert boss.run_sync(REQUEST).output == "boss is done"


def test_a_made_up_tool_that_only_sounds_like_a_hand_off_is_left_to_the_framework():
    world = scripted(bank=[Call("transfer_to_savings")])

    def transfer_to_checking() -> str:
        return "sent"

    bank = instrument(agent(world, "bank", tools=[transfer_to_checking]), make_guard())
    assert bank.run_sync(REQUEST).output == "bank is done"


def test_a_summariser_in_a_hook_is_no_delegate():
    world, (guard, hops) = scripted(boss=[], summariser=[]), watching(max_hops=0)
    summariser = agent(world, "summariser")

    async def summarise(messages):
        await summariser.run("Summarise.")
        return messages

    boss = instrument(agent(world, "boss", capabilities=[ProcessHistory(summarise)]), guard)
    for style in ("async", "stream"):
        assert run_once(boss, REQUEST, style)[0] == "boss is done"
    assert hops == []
    assert [RULE in seen.text for seen in world.seen_by("summariser")] == [False, False]


@pytest.mark.parametrize("style", driver.styles)
def test_a_programmatic_hand_off_is_a_transfer(style, spans):
    world, guard = scripted(triage=[], billing=[]), make_guard()
    team = instrument([agent(world, "triage"), agent(world, "billing")], guard)

    async def loop():
        for member in itertools.cycle(team):
            await asyncio.wait_for(member.run("Yours."), 30)

    with pytest.raises(HopLimitExceeded, match="possible ping-pong"), guard.request(REQUEST):
        if style == "async":
            asyncio.run(guard.workflow(prompt="text")(lambda text: loop())(REQUEST))
        elif style in ("sync", "stream_sync"):
            for member in itertools.islice(itertools.cycle(team), 9):
                run_once(member, "Yours.", style)
        else:
            asyncio.run(streamed_loop(guard, team, style))
    assert len(world.seen) == 4
    assert_briefed(world, "billing", REQUEST)
    kinds = {span.attributes.get("hopguard.kind") for span in spans.get_finished_spans()}
    assert kinds == {None, "transfer"}


async def streamed_loop(guard, team, style):
    async with guard.request(REQUEST):
        for member in itertools.islice(itertools.cycle(team), 9):
            await arun(member, "Yours.", style)


@pytest.mark.parametrize("style", driver.styles)
def test_instructions_are_inside_the_request(style):
    world = scripted(boss=[])
    boss = agent(world, "boss", instructions=lambda: f"Serve: {hopguard.current().request}")
    run_once(instrument(boss, make_guard()), REQUEST, style)
    assert world.seen[0].said_by("system").startswith(f"Serve: {REQUEST}\n\n")
