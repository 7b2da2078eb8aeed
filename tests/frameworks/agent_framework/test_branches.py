"""What a stop in one branch does to the others."""

import asyncio
from contextlib import suppress

import agent_framework as af
import pytest
from agent_framework_orchestrations import ConcurrentBuilder

import hopguard
from hopguard import ToolLoopDetected
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, World
from tests.frameworks.agent_framework.apps import guarded, run
from tests.frameworks.agent_framework.driver import agents, requests_in, said_in
from tests.frameworks.agent_framework.test_endings import (
    ANSWERS,
    NEXT_TURN,
    REFUND,
    STOPS,
    assert_valid,
    looper,
)

either_ending = pytest.mark.parametrize("options", [STOPS, ANSWERS], ids=["raises", "answers"])


@either_ending
def test_an_executor_of_the_apps_own_is_not_cancelled_halfway(how, options):
    first, slow = agents(World(Agent("a"), looper("b"))).values()
    stopped, steps = asyncio.Event(), []

    @af.executor
    async def pay(_: af.AgentExecutorResponse, ctx: af.WorkflowContext[str, str]):
        steps.append("charged")
        await stopped.wait()
        for _ in range(200):  # the stop has every chance to cancel it
            await asyncio.sleep(0)
        steps.append("recorded")

    builder = af.WorkflowBuilder(start_executor=first).add_fan_out_edges(first, [pay, slow])
    workflow, _ = guarded(builder, on_violation=lambda _: stopped.set(), **options)
    with suppress(ToolLoopDetected):
        run(workflow, how, REQUEST)
    assert steps == ["charged", "recorded"]


def stop_beside_a_request(options, *later):
    world = World(Agent("payer", [REFUND, *later], ("refund", "send_email")), looper("b"))
    builder = ConcurrentBuilder(participants=list(agents(world, confirm=("refund",)).values()))
    guard, events = make_guard(**options), []
    workflow = hopguard.instrument(builder.build(), guard)

    async def read():
        async for event in workflow.run(REQUEST, stream=True):
            events.append(event)

    no_mail = [{"id": "R1", "forbids": "send_email"}]
    with suppress(ToolLoopDetected), guard.request(REQUEST, constraints=no_mail):
        asyncio.run(read())
    (asked,) = requests_in(events)
    return world, workflow, asked


@either_ending
def test_a_request_that_outlives_a_stop_keeps_its_constraints(how, options):
    world, workflow, asked = stop_beside_a_request(options, Call("send_email"))
    run(workflow, how, responses={asked.request_id: asked.data.to_function_approval_response(True)})
    assert "R1" in world.seen[-1].said_by("tool")
    assert world.ran_names == ["read_records", "read_records", "refund"]


@either_ending
def test_cancelling_such_a_request_readies_the_next_turn(how, options):
    world, workflow, asked = stop_beside_a_request(options)
    asyncio.run(workflow.cancel_pending_requests([asked.request_id]))
    assert said_in(run(workflow, how, NEXT_TURN))[-1] == "Nine to five."
    assert "refund" not in world.ran_names
    assert_valid(workflow)
