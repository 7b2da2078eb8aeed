"""Later turns, pauses, checkpoints, and whose words reach a model."""

import asyncio

import agent_framework as af
import pytest
from agent_framework_orchestrations import (
    AgentRequestInfoResponse,
    HandoffAgentUserRequest,
    SequentialBuilder,
)

import hopguard
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.words import assert_briefed
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Pass, Say, World
from tests.frameworks.agent_framework.apps import deleter, guarded, run, step, team
from tests.frameworks.agent_framework.driver import agents, requests_in, team_builder


def approve(events):
    (asked,) = requests_in(events)
    return {asked.request_id: asked.data.to_function_approval_response(True)}


def test_a_second_message_reaches_the_receiver(how):
    plain, world = (handoff(passes_to=("triage",)) for _ in range(2))
    for each, workflow in ((plain, team(plain).build()), (world, guarded(team(world))[0])):
        each.entry.script = [Say("Shall I?"), Pass("billing")]
        run(workflow, how, REQUEST)
        run(workflow, how, "Yes, go ahead.")
    assert "Yes, go ahead." not in plain.seen_by("billing")[0].text
    assert_briefed(world, "billing", REQUEST, "Yes, go ahead.")


def test_an_earlier_message_is_restored_where_the_workflow_keeps_history(how):
    world = handoff(forgetful=True)
    world.entry.script = [Say("Shall I?"), Pass("billing")]
    workflow, _ = guarded(team(world))
    run(workflow, how, REQUEST)
    run(workflow, how, "Yes, go ahead.")
    assert_briefed(world, "billing", REQUEST, "Yes, go ahead.")


def test_a_stateless_workflow_shows_nobody_the_last_users_words(how):
    world = World(Agent("a"), Agent("b"))
    a, b = agents(world).values()

    async def both(text, ctx):
        await b.run((await a.run(text)).text)

    workflow, _ = guarded(af.WorkflowBuilder(start_executor=step(both)))
    run(workflow, how, "I am Ann.")
    run(workflow, how, "I am Bob.")
    assert "Bob" in world.seen[-1].text and "Ann" not in world.seen[-1].text


def test_a_list_of_messages_gives_the_request_and_the_earlier_turns(how):
    workflow, handed = guarded(team(handoff()))
    turns = [("user", REQUEST), ("assistant", "Shall I?"), ("user", "Yes.")]
    run(workflow, how, [af.Message(role, [text]) for role, text in turns])
    assert (handed[0].earlier, handed[0].request) == ((REQUEST,), "Yes.")


def test_an_input_of_the_apps_own_type_takes_the_open_requests_words():
    world, guard = World(Agent("a"), Agent("b")), make_guard()
    a, b = agents(world).values()

    @af.executor
    async def ticket(number: int, ctx: af.WorkflowContext[str]) -> None:
        await ctx.send_message(f"Ticket {number}")

    builder = af.WorkflowBuilder(start_executor=ticket).add_chain([ticket, a, b])
    with guard.request(REQUEST):
        asyncio.run(hopguard.instrument(builder.build(), guard).run(7))
    assert_briefed(world, "b", REQUEST)


def test_the_path_and_the_requests_constraints_outlast_a_pause(how):
    script = Call("refund", {"amount": 5}), Call("read_records"), Pass("triage")
    world, guard = handoff(*script, passes_to=("triage",)), make_guard(max_hops=1)
    workflow = hopguard.instrument(team(world, confirm=("refund",)).build(), guard)
    with guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "read_*"}]):
        events = run(workflow, how, REQUEST)
    with pytest.raises(hopguard.HopLimitExceeded) as caught:
        run(workflow, how, responses=approve(events))
    assert (caught.value.path, world.ran_names) == (("triage", "billing", "triage"), ["refund"])


def test_a_humans_approval_does_not_lift_a_constraint(how):
    world = handoff(Call("delete_records"))
    workflow, _ = guarded(team(world, confirm=("delete_records",)))
    run(workflow, how, responses=approve(run(workflow, how, REQUEST)))
    assert world.ran == [] and "did not run" in world.seen[-1].text


def test_the_total_outlasts_a_review_between_steps(how):
    world = World(*map(Agent, "abcde"))
    builder = SequentialBuilder(participants=list(agents(world).values()))
    workflow, _ = guarded(builder.with_request_info(agents=["c"]), max_hops=1, max_total_hops=2)
    (asked,) = requests_in(run(workflow, how, REQUEST))
    with pytest.raises(hopguard.HopLimitExceeded):
        run(workflow, how, responses={asked.request_id: AgentRequestInfoResponse.approve()})
    assert not world.seen_by("e")


def test_cancelling_a_pending_request_carries_on_under_the_guard():
    world = handoff(Call("refund", {"amount": 5}), Call("delete_records"), forgetful=True)
    workflow, handed = guarded(team(world, confirm=("refund",)), max_hops=1)
    (asked,) = requests_in(run(workflow, "async", REQUEST))
    asyncio.run(workflow.cancel_pending_requests([asked.request_id]))
    assert (world.ran, len(world.seen_by("billing")), len(handed)) == ([], 3, 1)
    assert_briefed(world, "billing", REQUEST)


def test_a_checkpoint_carries_the_words_to_a_new_workflow_and_guard(how):
    world = handoff(Call("refund", {"amount": 5}), forgetful=True)
    storage = af.InMemoryCheckpointStorage()
    built = agents(world, confirm=("refund",))
    first, second = (
        guarded(team_builder(world, built, checkpoint_storage=storage))[0] for _ in range(2)
    )
    events = run(first, how, REQUEST)
    world.seen.clear()
    run(second, how, responses=approve(events), checkpoint_id=first.get_last_checkpoint_id())
    assert world.ran_names == ["refund"]
    assert_briefed(world, "billing", REQUEST)


def test_the_path_outlasts_a_checkpoint_that_is_restored_before_the_answer(how):
    world = handoff(Call("refund", {"amount": 5}), Pass("triage"), passes_to=("triage",))
    built, guard = agents(world, confirm=("refund",)), make_guard(max_hops=1)
    storage = af.InMemoryCheckpointStorage()
    first, second = (
        hopguard.instrument(team_builder(world, built, checkpoint_storage=storage).build(), guard)
        for _ in range(2)
    )
    events = run(first, how, REQUEST)
    run(second, how, checkpoint_id=first.get_last_checkpoint_id())
    with pytest.raises(hopguard.HopLimitExceeded) as caught:
        run(second, how, responses=approve(events))
    assert caught.value.path == ("triage", "billing", "triage")


def test_a_turn_after_a_checkpoint_keeps_the_earlier_one(how):
    world, storage = handoff(forgetful=True), af.InMemoryCheckpointStorage()
    world.entry.script = [Say("Shall I?"), Pass("billing")]
    first, second = (
        guarded(team_builder(world, agents(world), checkpoint_storage=storage))[0] for _ in range(2)
    )
    (asked,) = requests_in(run(first, how, REQUEST))
    reply = {asked.request_id: HandoffAgentUserRequest.create_response("Yes, go ahead.")}
    run(second, how, responses=reply, checkpoint_id=first.get_last_checkpoint_id())
    assert_briefed(world, "billing", REQUEST, "Yes, go ahead.")


def test_work_left_running_is_guarded_and_gets_no_other_users_words():
    world = World(Agent("boss", [Call("read_records")], tools=("read_records",)), deleter("w1"))
    jobs, workers = asyncio.Queue(), []

    async def worker():
        await built["w1"].run(await jobs.get())

    async def read_records() -> str:
        workers.append(asyncio.create_task(worker()))
        return "queued"

    async def main():
        workflow, _ = guarded(team_builder(world, built))
        await workflow.run(REQUEST)
        jobs.put_nowait("I am Bob.")
        await workers[0]

    world.tools["read_records"] = read_records
    built = agents(world)
    asyncio.run(main())
    assert world.ran == [] and "did not run" in world.seen[-1].text
    assert REQUEST not in world.seen[-1].text


def test_a_new_request_inside_a_tool_has_its_own_words(how):
    boss = Agent("boss", [Call("read_records")], tools=("read_records",))
    world, job, guard = World(boss), handoff(forgetful=True), make_guard()

    async def read_records() -> str:
        with guard.request("I am Bob."):
            await hopguard.instrument(team(job).build(), guard).run("I am Bob.")
        return "served"

    world.tools["read_records"] = read_records
    run(hopguard.instrument(team(world).build(), guard), how, REQUEST)
    assert_briefed(job, "billing", "I am Bob.")
    assert REQUEST not in job.seen[-1].text
