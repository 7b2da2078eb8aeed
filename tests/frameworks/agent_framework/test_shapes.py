"""Workflows other than handoffs and pipelines."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import agent_framework as af
import pytest
from agent_framework_orchestrations import (
    ConcurrentBuilder,
    GroupChatBuilder,
    MagenticBuilder,
    SequentialBuilder,
)

import hopguard
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.words import assert_briefed
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Pass, Say, World
from tests.frameworks.agent_framework.apps import deleter, edges, guarded, run, step, team
from tests.frameworks.agent_framework.driver import Model, agents, team_builder

WORKERS = ["w1", "w2", "w3", "w4"]


def picks(speaker):
    return Say(json.dumps({"terminate": not speaker, "reason": "", "next_speaker": speaker}))


def progress(speaker, done=False):
    answers = {
        "is_request_satisfied": done,
        "is_in_loop": False,
        "is_progress_being_made": True,
        "next_speaker": speaker,
        "instruction_or_question": "Go on.",
    }
    return Say(json.dumps({key: {"reason": "", "answer": a} for key, a in answers.items()}))


def group_chat(world):
    boss, *workers = agents(world).values()
    return GroupChatBuilder(participants=workers, orchestrator_agent=boss)


def magentic(*turns):
    world = World(Agent("boss", [Say("Facts."), Say("Plan."), *turns]), *map(deleter, WORKERS))
    boss, *workers = agents(world).values()
    return world, MagenticBuilder(participants=workers, manager_agent=boss)


def test_a_group_chat_of_four_is_one_hop_deep(how):
    world = World(Agent("boss", [*map(picks, WORKERS), picks(None)]), *map(deleter, WORKERS))
    workflow, handed = guarded(group_chat(world), max_hops=1, max_repeats=2)
    run(workflow, how, REQUEST)
    assert [(p.path, p.hop) for p in handed] == [(("boss", w), 1) for w in WORKERS]
    assert world.ran == []
    assert_briefed(world, "w4", REQUEST)


def test_a_group_chat_that_loops_is_stopped(how):
    world = World(Agent("boss", lambda seen: picks("w1")), Agent("w1"))
    with pytest.raises(hopguard.PingPongDetected, match=r"'boss'.*'w1'"):
        run(guarded(group_chat(world), max_repeats=2)[0], how, REQUEST)
    assert len(world.seen) <= 7


def test_a_group_chats_unknown_speaker_is_no_success(how):
    world = World(Agent("boss", [picks("nobody")]), Agent("w1"))
    with pytest.raises(ValueError, match="nobody"):
        run(guarded(group_chat(world))[0], how, REQUEST)


def test_magentic_workers_get_the_users_words(how):
    world, builder = magentic(*map(progress, WORKERS), progress("none", done=True))
    workflow, handed = guarded(builder, max_hops=1, max_repeats=2)
    run(workflow, how, REQUEST)
    assert (edges(handed), world.ran) == ([("boss", w) for w in WORKERS], [])
    assert_briefed(world, "w1", REQUEST)


def test_magentics_unknown_speaker_is_reported(how):
    tries = [progress("nobody")] * 3
    run(magentic(*tries)[1].build(), how, REQUEST)  # unguarded, it is a success
    with pytest.raises(hopguard.UnknownReceiver) as caught:
        run(guarded(magentic(*tries)[1])[0], how, REQUEST)
    assert (caught.value.sender, caught.value.receiver) == ("boss", "nobody")


@pytest.mark.parametrize("field", ["_progress_ledger", "_participant_registry"])
def test_a_version_of_magentic_without_a_field_is_refused(field):
    inner = magentic()[1].build()
    outer = af.WorkflowBuilder(start_executor=af.WorkflowExecutor(inner, "inner")).build()
    delattr(inner.get_start_executor(), field)
    for workflow in (inner, outer):
        with pytest.raises(hopguard.ConfigurationError, match=field):
            hopguard.instrument(workflow, hopguard.Guard(max_hops=1))


def test_concurrent_agents_do_not_follow_each_other(how):
    world, caught = World(*map(deleter, WORKERS)), []
    builder = ConcurrentBuilder(participants=list(agents(world).values()))
    workflow, handed = guarded(builder, max_hops=0, on_violation=caught.append)
    run(workflow, how, REQUEST)
    assert (handed, world.ran, sorted(v.sender for v in caught)) == ([], [], WORKERS)


def test_a_fan_out_and_in_follows_the_edges(how):
    world = World(*map(Agent, ["plan", "a", "b", "write"]))
    plan, a, b, write = agents(world).values()

    @af.executor
    async def join(parts: list[af.AgentExecutorResponse], ctx: af.WorkflowContext[str]) -> None:
        await ctx.send_message("Sum up.")

    builder = af.WorkflowBuilder(start_executor=plan).add_fan_out_edges(plan, [a, b])
    workflow, handed = guarded(builder.add_fan_in_edges([a, b], join).add_edge(join, write))
    run(workflow, how, REQUEST)
    assert edges(handed) == [("plan", "a"), ("plan", "b"), ("a", "write")]
    assert_briefed(world, "write", REQUEST)


def test_a_cycle_of_fixed_edges_stops_at_the_total(how):
    world = World(Agent("writer"), Agent("critic"))
    writer, critic = (
        af.AgentExecutor(a, context_mode="last_agent") for a in agents(world).values()
    )
    builder = af.WorkflowBuilder(start_executor=writer)
    builder.add_edge(writer, critic).add_edge(critic, writer)
    with pytest.raises(hopguard.HopLimitExceeded, match="max_total_hops"):
        run(guarded(builder, max_hops=1, max_total_hops=4)[0], how, REQUEST)
    assert len(world.seen_by("critic")) == 4


def test_an_executor_may_run_its_agents_on_many_items(how):
    world = World(Agent("sort"), deleter("file"))
    sort, file = agents(world).values()

    async def each(text, ctx):
        for item in range(5):
            await sort.run(f"Item {item}")
            await file.run(f"Item {item}")

    builder = af.WorkflowBuilder(start_executor=step(each))
    workflow, handed = guarded(builder, max_hops=1, max_repeats=2)
    run(workflow, how, REQUEST)
    assert (edges(handed), world.ran) == ([("sort", "file")] * 5, [])
    assert_briefed(world, "file", REQUEST)


def test_an_executor_that_calls_a_chat_client_is_an_agent(how):
    world = World(Agent("triage"), deleter("clerk"))
    triage = agents(world)["triage"]

    @af.executor
    async def clerk(prior: af.AgentExecutorResponse, ctx: af.WorkflowContext) -> None:
        options = {"tools": [af.tool(world.tools["delete_records"])]}
        await Model(world, "clerk").get_response([af.Message("user", ["Go."])], options=options)

    workflow, handed = guarded(af.WorkflowBuilder(start_executor=triage).add_edge(triage, clerk))
    run(workflow, how, REQUEST)
    assert (edges(handed), world.ran) == ([("triage", "clerk")], [])
    assert_briefed(world, "clerk", REQUEST)


def test_a_custom_agent_is_counted_and_routed():
    class Remote(af.BaseAgent):
        async def run(self, messages=None, **kwargs):
            return af.AgentResponse(messages=[af.Message("assistant", ["Done."])])

    first, last = agents(World(Agent("first"), Agent("last"))).values()
    builder = SequentialBuilder(participants=[first, Remote(name="remote"), last])
    workflow, handed = guarded(builder)
    run(workflow, "async", REQUEST)
    assert edges(handed) == [("first", "remote"), ("remote", "last")]
    guard = make_guard()
    guard.declare("remote", accepts="none")
    with pytest.raises(hopguard.HandoffRefused):
        run(hopguard.instrument(builder.build(), guard), "async", REQUEST)


def test_the_path_runs_through_a_sub_workflow(how):
    world = World(Agent("first"), Agent("a"), deleter("b"), Agent("last"))
    first, a, b, last = agents(world).values()
    inner = SequentialBuilder(participants=[a, b]).build().as_agent("inner")
    workflow, handed = guarded(SequentialBuilder(participants=[first, inner, last]))
    run(workflow, how, REQUEST)
    assert (handed[-1].path, world.ran) == (("first", "a", "b", "last"), [])


def test_a_workflow_used_as_a_tool_is_a_delegation(how):
    world = World(Agent("boss", [Delegate("desk")]), Agent("a"), deleter("b"))
    boss, a, b = agents(world).values()
    desk = SequentialBuilder(participants=[a, b]).build().as_agent("desk")
    boss.default_options["tools"] = [desk.as_tool()]
    workflow, handed = guarded(af.WorkflowBuilder(start_executor=boss))
    run(workflow, how, REQUEST)
    assert (edges(handed), world.ran) == ([("boss", "a"), ("a", "b")], [])
    assert_briefed(world, "a", REQUEST)


def test_the_same_delegation_made_side_by_side_is_no_loop(how):
    world = World(Agent("boss", [[Delegate("w1")] * 4], delegates_to=("w1",)), Agent("w1"))
    workflow, handed = guarded(team(world), max_hops=1, max_repeats=2)
    run(workflow, how, REQUEST)
    assert [p.hop for p in handed] == [1] * 4


def test_an_agent_run_from_a_tools_thread_pool_is_guarded(how):
    world = World(Agent("boss", [Call("read_records")], tools=("read_records",)), deleter("w1"))

    def read_records() -> str:
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: asyncio.run(built["w1"].run("Go.")).text).result()

    world.tools["read_records"] = read_records
    built = agents(world)
    workflow, handed = guarded(team_builder(world, built))
    run(workflow, how, REQUEST)
    assert (edges(handed), world.ran) == ([("boss", "w1")], [])


def test_what_middleware_consults_is_not_in_the_line_of_control(how):
    world = handoff(Pass("triage"), passes_to=("triage",))
    checks = World(Agent("moderator"), Agent("filter"))
    moderator = agents(checks)["moderator"]

    @af.agent_middleware
    async def moderate(context, call_next):
        await Model(checks, "filter").get_response([af.Message("user", ["Safe?"])])
        await moderator.run("Safe?")
        await call_next()

    built = agents(world)
    built["billing"].middleware = [moderate]
    workflow, handed = guarded(team_builder(world, built), max_hops=2)
    run(workflow, how, REQUEST)
    assert edges(handed) == [("triage", "moderator"), ("triage", "billing"), ("billing", "triage")]
    assert REQUEST not in checks.seen_by("filter")[0].text


def test_autonomous_turns_are_no_hops(how):
    world = handoff(passes_to=("triage",))
    builder = team(world).with_autonomous_mode(turn_limits={"billing": 5})
    workflow, handed = guarded(builder, max_hops=1, max_repeats=2)
    run(workflow, how, REQUEST)
    assert (len(world.seen_by("billing")), len(handed)) == (6, 1)
