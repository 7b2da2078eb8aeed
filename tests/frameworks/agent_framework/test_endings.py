"""Corrections, last answers, tool loops and budgets: what is particular to this framework."""

import asyncio
import sys
from pathlib import Path

import agent_framework as af
import pydantic
import pytest
from agent_framework_orchestrations import (
    ConcurrentBuilder,
    HandoffAgentUserRequest,
    SequentialBuilder,
)

import hopguard
from hopguard import Budget, BudgetExceeded, ToolLoopDetected
from hopguard.adapters.agent_framework import ADAPTER
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, TOKENS, Agent, Call, Pass, Say, World
from tests.frameworks.agent_framework.apps import edges, guarded, run, step, team
from tests.frameworks.agent_framework.driver import (
    Model,
    agents,
    events_of,
    requests_in,
    said_in,
    stored_contents,
    team_builder,
)
from tests.frameworks.agent_framework.test_openai_client import client
from tests.frameworks.agent_framework.test_shapes import group_chat, magentic, picks, progress

SORRY = "Let me get a colleague."
NEXT_TURN = "And what are your opening hours?"
READ, REFUND = Call("read_records"), Call("refund", {"amount": 5})
STOPS = {"max_tool_repeats": 2}
ANSWERS = {**STOPS, "fallback_message": SORRY}
VERIFY_FIRST = {"id": "V1", "forbids": "read_records", "when": "!('verify_identity' in ran)"}


class Invoice(pydantic.BaseModel):
    total: int


def looper(name, **options):
    """It reads for ever on the user's first turn, and answers the next."""

    def script(seen):
        return Say("Nine to five.") if NEXT_TURN in seen.text else READ

    return Agent(name, script, ("read_records", "refund"), **options)


def pipeline(world, **options):
    return SequentialBuilder(participants=list(agents(world).values()), **options)


def outputs(events):
    return [event.data for event in events if event.type == "output"]


def reply(events, text=NEXT_TURN):
    (asked,) = requests_in(events)
    return {asked.request_id: HandoffAgentUserRequest.create_response(text)}


def ask(agent, how, text, **options):
    async def main():
        if how == "async":
            return (await agent.run(text, **options)).text
        stream = agent.run(text, stream=True, **options)
        shown = "".join([update.text async for update in stream])
        assert (await stream.get_final_response()).text == shown
        return shown

    return asyncio.run(main())


def assert_valid(workflow):
    stored = stored_contents(workflow)
    calls, results = (
        sorted(c.call_id for c in stored if c.type == kind)
        for kind in ("function_call", "function_result")
    )
    assert calls and calls == results


def test_a_refused_handoff_is_not_in_the_events(how):
    world = handoff()
    world.entry.script = [Pass("billing"), Say("All I have.")]
    events = run(guarded(team(world), max_hops=0, corrections=1)[0], how, REQUEST)
    assert "handoff_sent" not in [event.type for event in events]
    assert [asked.source_executor_id for asked in requests_in(events)] == ["triage"]


def test_an_agent_with_no_tools_is_corrected_too(how):
    world = handoff(Pass("shipping"), tools=())
    workflow, _ = guarded(team(world), corrections=1)
    assert said_in(run(workflow, how, REQUEST))[-1] == "billing is done"
    assert "You can't hand off to 'shipping'" in world.seen[-1].said_by("tool")
    assert_valid(workflow)


def test_a_wrong_name_is_corrected_where_an_unknown_call_would_end_the_run(how):
    world = handoff()
    world.entry.script = [Pass("biling"), Pass("billing")]
    built = agents(world)
    built["triage"].client.function_invocation_configuration["terminate_on_unknown_calls"] = True
    events = run(guarded(team_builder(world, built), corrections=1)[0], how, REQUEST)
    assert said_in(events)[-1] == "billing is done"


def test_an_agent_whose_name_is_changed_in_its_tool_keeps_its_routes(how):
    triage = Agent("triage", [Pass("biling"), Pass("Billing_Desk")], passes_to=("Billing Desk",))
    world, guard = World(triage, Agent("Billing Desk")), make_guard(corrections=1)
    guard.declare("triage", hands_to=["Billing Desk"])
    run(hopguard.instrument(team(world).build(), guard), how, REQUEST)
    assert "You may hand to Billing Desk" in world.seen[1].text and world.seen_by("Billing Desk")


def test_a_wrong_name_beside_a_right_one_refuses_only_itself(how):
    world = handoff()
    world.entry.script = [[Pass("biling"), Pass("billing")]]
    workflow, handed = guarded(team(world), corrections=1)
    run(workflow, how, REQUEST)
    assert edges(handed) == [("triage", "billing")]
    assert_valid(workflow)


def test_a_wrong_name_beside_a_call_that_waits_for_approval_is_corrected(how):
    world = handoff()
    world.entry.tools, world.entry.script = ("refund",), [[Pass("biling"), REFUND], REFUND]
    workflow, _ = guarded(team(world, confirm=("refund",)), corrections=1)
    (asked,) = requests_in(run(workflow, how, REQUEST))
    run(workflow, how, responses={asked.request_id: asked.data.to_function_approval_response(True)})
    assert world.ran_names == ["refund"] and "You may hand to billing" in world.seen[-1].text
    assert_valid(workflow)


def test_no_tool_runs_beside_a_wrong_name_that_stops_the_run(how):
    world = handoff()
    world.entry.tools, world.entry.script = ("refund",), [[REFUND, Pass("biling")]]
    workflow, _ = guarded(team(world))
    with pytest.raises(hopguard.UnknownReceiver):
        run(workflow, how, REQUEST)
    assert world.ran == []
    assert_valid(workflow)


def test_a_handoff_that_the_apps_middleware_turns_down_is_no_hop(how):
    @af.function_middleware
    async def not_now(context, call_next):
        context.result = "Not now."
        raise af.MiddlewareTermination

    world = handoff()
    built = agents(world)
    built["triage"].middleware = [not_now]
    workflow, handed = guarded(team_builder(world, built), corrections=1)
    run(workflow, how, REQUEST)
    assert (handed, len(world.seen)) == ([], 1)


def test_a_fixed_step_is_not_corrected(how):
    world = World(Agent("a"), Agent("b"))
    with pytest.raises(hopguard.HopLimitExceeded):
        run(guarded(pipeline(world), max_hops=0, max_total_hops=0, corrections=2)[0], how, REQUEST)
    assert len(world.seen) == 1


@pytest.mark.parametrize("autonomous", [False, True])
def test_a_handoff_workflow_asks_for_the_next_turn_after_the_last_answer(how, autonomous):
    world = World(Agent("triage", [Pass("billing")], passes_to=("billing",)), looper("billing"))
    built, storage = agents(world), af.InMemoryCheckpointStorage()

    def build():
        builder = team_builder(world, built, checkpoint_storage=storage)
        if autonomous:
            builder.with_autonomous_mode(turn_limits={"billing": 1})
        return guarded(builder, **ANSWERS)[0]

    first = build()
    events = run(first, how, REQUEST)
    assert said_in(events)[1:] == [SORRY]
    after = run(build(), how, responses=reply(events), checkpoint_id=first.get_last_checkpoint_id())
    assert said_in(after)[-1] == "Nine to five."
    assert world.seen[-1].text.count(SORRY) == world.seen[-1].text.count(REQUEST) == 1


def test_the_sender_answers_when_the_tokens_run_out_at_a_handoff(how):
    workflow, handed = guarded(team(handoff()), budget=Budget(tokens=TOKENS - 1), **ANSWERS)
    events = run(workflow, how, REQUEST)
    assert (said_in(events)[-1], handed) == (SORRY, [])
    assert [asked.source_executor_id for asked in requests_in(events)] == ["triage"]


@pytest.mark.parametrize("shown", [{}, {"output_from": ["b"], "intermediate_output_from": ["a"]}])
def test_the_last_answer_is_one_output_event_and_no_failure(how, shown):
    workflow, _ = guarded(pipeline(World(looper("a"), Agent("b")), **shown), **ANSWERS)
    events = run(workflow, how, REQUEST)
    (last,) = [event for event in events if getattr(event.data, "text", "") == SORRY]
    kind = af.AgentResponseUpdate if how == "stream" else af.AgentResponse
    assert (last.type, last.executor_id, type(last.data)) == ("output", "b", kind)
    assert not [event for event in events if "failed" in event.type]
    assert workflow.status is af.WorkflowRunState.IDLE


def test_no_later_executor_runs_even_from_the_checkpoint(how):
    world, mailed, storage = World(looper("a")), [], af.InMemoryCheckpointStorage()
    agent = agents(world)["a"]

    async def careless(text, ctx):
        try:
            await agent.run(text)
        except hopguard.Violation:
            await ctx.send_message("Nothing found.")

    async def mail(text, ctx):
        mailed.append(text)

    first = step(careless)
    builder = af.WorkflowBuilder(start_executor=first, checkpoint_storage=storage)
    workflow, _ = guarded(builder.add_edge(first, step(mail, "mail")), **ANSWERS)
    assert outputs(run(workflow, how, REQUEST)) == [SORRY]
    run(workflow, how, checkpoint_id=workflow.get_last_checkpoint_id())
    assert mailed == []


def test_a_workflow_with_typed_output_raises(how):
    @af.executor
    async def bill(prior: af.AgentExecutorResponse, ctx: af.WorkflowContext[str, Invoice]) -> None:
        await ctx.yield_output(Invoice(total=1))

    agent = agents(World(looper("a")))["a"]
    builder = af.WorkflowBuilder(start_executor=agent).add_edge(agent, bill)
    with pytest.raises(ToolLoopDetected) as caught:
        run(guarded(builder, **ANSWERS)[0], how, REQUEST)
    assert caught.value.outcome == "stopped"


def test_only_the_last_agents_response_format_matters(how):
    def typed(name):
        built = agents(World(looper("a"), Agent("b")))
        built[name].default_options["response_format"] = Invoice
        return guarded(SequentialBuilder(participants=list(built.values())), **ANSWERS)[0]

    assert said_in(run(typed("a"), how, REQUEST)) == [SORRY]
    with pytest.raises(ToolLoopDetected):
        run(typed("b"), how, REQUEST)


@pytest.mark.parametrize("kind", [af.Message, list[af.Message], af.AgentResponse])
def test_the_last_answer_has_the_type_that_the_last_executor_declares(how, kind):
    async def finish(prior: af.AgentExecutorResponse, ctx: af.WorkflowContext[str, kind]):
        pytest.fail("It ran after the stop.")

    agent = agents(World(looper("a")))["a"]
    last = af.FunctionExecutor(finish)
    builder = af.WorkflowBuilder(start_executor=agent, output_from=[last]).add_edge(agent, last)
    (answer,) = outputs(run(guarded(builder, **ANSWERS)[0], how, REQUEST))
    if kind == list[af.Message]:
        kind, (answer,) = af.Message, answer
    assert (type(answer), answer.text) == (kind, SORRY)


@pytest.mark.parametrize("manager", ["group_chat", "magentic"])
def test_a_managers_loop_ends_in_the_last_answer(how, manager):
    if manager == "magentic":
        _, builder = magentic(*[progress("w1")] * 9)
    else:
        builder = group_chat(World(Agent("boss", lambda seen: picks("w1")), Agent("w1")))
    workflow, _ = guarded(builder, budget=Budget(model_calls=6), **ANSWERS)
    assert said_in(run(workflow, how, REQUEST)) == [SORRY]


@pytest.mark.parametrize("options", [STOPS, ANSWERS], ids=["stop", "last_answer"])
def test_a_finished_branch_is_not_mixed_into_the_next_turn(how, options):
    world = World(Agent("quick", [Say("Old news."), Say("New.")]), looper("slow"))
    workflow, _ = guarded(ConcurrentBuilder(participants=list(agents(world).values())), **options)
    if options is STOPS:
        with pytest.raises(ToolLoopDetected):
            run(workflow, how, REQUEST)
    else:
        assert said_in(run(workflow, how, REQUEST)) == [SORRY]
    assert said_in(run(workflow, how, NEXT_TURN)) == ["New.", "Nine to five."]


def test_a_fan_in_forgets_what_it_held_at_the_stop(how):
    world = World(Agent("a"), Agent("quick", [Say("Old news."), Say("New.")]), Agent("b"))
    first, quick, before = agents(world).values()
    slow = agents(World(looper("slow")))["slow"]

    @af.executor
    async def join(parts: list[af.AgentExecutorResponse], ctx: af.WorkflowContext[str, str]):
        await ctx.yield_output(" ".join(part.agent_response.text for part in parts))

    builder = af.WorkflowBuilder(start_executor=first, output_from=[join])
    builder.add_fan_out_edges(first, [quick, before]).add_edge(before, slow)
    workflow, _ = guarded(builder.add_fan_in_edges([quick, slow], join), **ANSWERS)
    assert outputs(run(workflow, how, REQUEST)) == [SORRY]
    assert outputs(run(workflow, how, NEXT_TURN)) == ["New. Nine to five."]


def test_a_stop_lets_another_branch_finish_its_call(how):
    world, stopped = World(Agent("payer", [REFUND], ("refund",)), looper("b")), asyncio.Event()

    async def refund(amount: float) -> str:
        await stopped.wait()
        for _ in range(200):  # the stop has every chance to cancel it
            await asyncio.sleep(0)
        return "refunded"

    world.tools["refund"] = refund
    builder = ConcurrentBuilder(participants=list(agents(world).values()))
    workflow, _ = guarded(builder, on_violation=lambda _: stopped.set(), **STOPS)
    with pytest.raises(ToolLoopDetected):
        run(workflow, how, REQUEST)
    run(workflow, how, NEXT_TURN)
    assert world.seen_by("payer")[-1].said_by("tool") == "refunded"
    assert_valid(workflow)


def test_two_branches_that_stop_give_one_answer(how):
    builder = ConcurrentBuilder(
        participants=list(agents(World(looper("a"), looper("b"))).values()), output_from="all"
    )
    assert said_in(run(guarded(builder, **ANSWERS)[0], how, REQUEST)) == [SORRY]


def test_a_workflow_agent_gives_the_last_answer_of_a_sub_workflow_once(how):
    inner = pipeline(World(looper("a"))).build().as_agent("inner")
    agent = guarded(SequentialBuilder(participants=[inner]), **ANSWERS)[0].as_agent("desk")
    assert [ask(agent, how, text) for text in (REQUEST, NEXT_TURN)] == [SORRY, "Nine to five."]


def test_a_workflow_agent_takes_a_new_message_after_a_stop(how):
    agent = guarded(team(World(looper("a"))), **STOPS)[0].as_agent("desk")
    with pytest.raises(ToolLoopDetected):
        ask(agent, how, REQUEST)
    assert ask(agent, how, NEXT_TURN) == "Nine to five."


@pytest.mark.parametrize("each_call", [False, True], ids=["stored_per_run", "stored_per_call"])
def test_a_stop_leaves_each_message_in_the_history_once(how, each_call):
    world = World(looper("a"))
    built = agents(world)
    built["a"].require_per_service_call_history_persistence = each_call
    workflow, _ = guarded(team_builder(world, built), **STOPS)
    with pytest.raises(ToolLoopDetected):
        run(workflow, how, REQUEST)
    run(workflow, how, NEXT_TURN)
    assert_valid(workflow)
    stopped = "This call did not finish, because the run was stopped (tool_loop)."
    assert world.seen[-1].said_by("tool").splitlines() == ["3 rows", "3 rows", stopped]
    assert world.seen[-1].said_by("user") == f"{REQUEST}\n{NEXT_TURN}"


@pytest.mark.parametrize(("calls", "results"), [(1, 0), (2, 1)])
def test_a_provider_that_keeps_the_history_gets_the_rest_on_the_next_turn(calls, results):
    world = World(Agent("triage", [Pass("billing")], passes_to=("billing",)), looper("billing"))
    workflow, _ = guarded(team(world, model=client), budget=Budget(model_calls=calls), **ANSWERS)
    run(workflow, "async", responses=reply(run(workflow, "async", REQUEST)))
    seen = world.seen[-1]
    assert seen.text.count(REQUEST) == seen.text.count(SORRY) == seen.text.count(NEXT_TURN) == 1
    assert seen.said_by("tool").count("3 rows") == results


def test_the_clients_own_limit_leaves_room_for_the_last_answer(how):
    world = World(looper("a"))
    built = agents(world)
    built["a"].client.function_invocation_configuration["max_iterations"] = 3
    assert said_in(run(guarded(team_builder(world, built), **ANSWERS)[0], how, REQUEST)) == [SORRY]


def test_a_run_that_a_cancelled_request_resumes_ends_in_the_last_answer():
    world = World(Agent("a", [REFUND, *[READ] * 3], ("read_records", "refund")))
    workflow, _ = guarded(team(world, confirm=("refund",)), **ANSWERS)
    (asked,) = requests_in(run(workflow, "async", REQUEST))
    assert said_in(asyncio.run(workflow.cancel_pending_requests([asked.request_id]))) == [SORRY]
    assert said_in(run(workflow, "async", NEXT_TURN)) == ["a is done"]
    assert world.seen[-1].said_by("tool").count("3 rows") == 2


def test_an_agent_outside_any_workflow_gives_the_last_answer(how):
    world = World(looper("a"), Agent("b"))
    a, b = agents(world).values()
    guard, session = make_guard(max_hops=0, max_total_hops=0, **ANSWERS), a.create_session()
    ADAPTER.install(guard)
    try:
        assert ask(a, how, REQUEST, session=session) == SORRY
        assert ask(a, how, NEXT_TURN, session=session) == "Nine to five."
        assert world.seen[-1].text.count(SORRY) == 1
        with pytest.raises(ToolLoopDetected):
            ask(a, how, REQUEST, options={"response_format": Invoice})

        async def one_too_many():
            with guard.request(NEXT_TURN):
                await a.run(NEXT_TURN)
                answer = b.run(NEXT_TURN, stream=how == "stream")
                return await (answer.get_final_response() if how == "stream" else answer)

        assert asyncio.run(one_too_many()).text == SORRY and not world.seen_by("b")
    finally:
        ADAPTER.uninstall()


def test_a_call_that_middleware_fails_is_part_of_a_loop(how):
    @af.function_middleware
    async def deny(context, call_next):
        raise PermissionError

    world = World(looper("a"))
    built = agents(world)
    built["a"].middleware = [deny]
    with pytest.raises(ToolLoopDetected):
        run(guarded(team_builder(world, built), **STOPS)[0], how, REQUEST)
    assert (world.ran, len(world.seen)) == ([], 3)


def test_an_mcp_tools_error_is_no_success(how, tmp_path):
    world = World(Agent("a", [Call("verify_identity"), READ]))
    args = [str(Path(__file__).with_name("mcp_server.py")), str(tmp_path / "log")]

    async def main():
        async with af.MCPStdioTool("records", command=sys.executable, args=args) as records:
            agent = af.Agent(Model(world, "a"), name="a", tools=[records])
            builder = af.WorkflowBuilder(start_executor=agent)
            await events_of(guarded(builder, constraints=[VERIFY_FIRST])[0], how, REQUEST)

    asyncio.run(main())
    assert (tmp_path / "log").read_text().split() == ["verify_identity"]


def test_each_model_calls_tokens_count_once(how):
    """The framework adds up usage over an agent's calls, in its stream too."""

    def serve(tokens):
        world = World(Agent("a", [READ, REFUND, READ], ("read_records", "refund")))
        return run(guarded(team(world), budget=Budget(tokens=tokens))[0], how, REQUEST)

    assert said_in(serve(3 * TOKENS + 1)) == ["a is done"]
    with pytest.raises(BudgetExceeded):
        serve(3 * TOKENS - 1)
