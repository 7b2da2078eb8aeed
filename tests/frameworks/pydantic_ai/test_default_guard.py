"""Under a default guard, nobody has listed the agents or checked their names."""

import pydantic_ai
import pytest
from pydantic_ai.capabilities import AbstractCapability

from hopguard.adapters.pydantic_ai import ADAPTER
from hopguard.testing.conformance.teams import warnings_of
from hopguard.testing.conformance.world import REQUEST, Call
from tests.frameworks.pydantic_ai.driver import model
from tests.frameworks.pydantic_ai.helpers import agent, scripted, watching


@pytest.fixture
def hops():
    guard, hops = watching()
    guard.declare("boss", tools=["ask"])
    ADAPTER.install(guard)
    yield hops
    ADAPTER.uninstall()


def test_a_hand_off_to_an_agent_that_has_yet_to_run_is_not_taken_for_a_tool(hops):
    world = scripted(boss=[Call("hand_off_to_billing")], billing=[])
    billing = agent(world, "billing")

    async def hand_off_to_billing() -> str:
        return (await billing.run("Refund it.")).output

    agent(
        world,
        "boss",
        output_type=[str, pydantic_ai.ToolOutput(hand_off_to_billing, name="hand_off_to_billing")],
    ).run_sync(REQUEST)
    assert [hop.receiver for hop in hops] == ["billing"]


def test_an_agent_that_a_hook_runs_is_no_hop_but_its_tools_are_gated(hops):
    world = scripted(boss=[], judge=[Call("delete_records"), Call("read_records")])
    judge = agent(
        world, "judge", tools=[world.tools["delete_records"], world.tools["read_records"]]
    )

    class Judged(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            await judge.run("Is this polite?")
            return request_context

    assert "is done" in agent(world, "boss", capabilities=[Judged()]).run_sync(REQUEST).output
    assert (hops, world.ran_names) == ([], ["read_records"])
    assert REQUEST not in world.seen_by("judge")[0].text


@pytest.mark.parametrize(("name", "warnings"), [("boss", 1), ("worker", 0)])
def test_two_agents_with_one_name_get_a_warning(hops, caplog, name, warnings):
    world = scripted(boss=[Call("ask")], worker=[])
    worker = pydantic_ai.Agent(model(world, "worker"), name=name)

    async def ask() -> str:
        return (await worker.run("Look it up.")).output

    agent(world, "boss", tools=[ask]).run_sync(REQUEST)
    assert len(warnings_of(caplog, "are both called 'boss'")) == warnings
