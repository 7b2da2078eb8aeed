"""Under a default guard, the runs that a guardrail makes on the SDK's own Runner."""

import pytest
from agents import Agent, GuardrailFunctionOutput, Runner, function_tool, output_guardrail

from hopguard.adapters.openai_agents import ADAPTER
from hopguard.testing.conformance import world as script
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Call
from tests.frameworks.openai_agents.driver import model


@pytest.fixture(autouse=True)
def no_hop_is_allowed():
    ADAPTER.install(make_guard(max_hops=0))
    yield
    ADAPTER.uninstall()


def answer_with_a_judge(*steps, tools=()):
    world = script.World(script.Agent("desk", []), script.Agent("judge", list(steps)))
    given = [function_tool(world.tools[name]) for name in tools]
    judge = Agent("judge", model=model(world, "judge"), tools=given)

    @output_guardrail
    async def judged(context, agent, output):
        await Runner.run(judge, "Is this polite?")
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

    desk = Agent("desk", model=model(world, "desk"), output_guardrails=[judged])
    assert "is done" in Runner.run_sync(desk, REQUEST).final_output
    assert REQUEST not in world.seen_by("judge")[0].text
    return world


def test_a_guardrails_model_run_is_no_hop_and_is_sent_nothing_more():
    assert answer_with_a_judge().seen_by("judge")[0].text.strip() == "Is this polite?"


def test_a_guardrails_agent_is_no_hop_but_its_tools_are_gated():
    tools = ("delete_records", "read_records")
    assert answer_with_a_judge(*map(Call, tools), tools=tools).ran_names == ["read_records"]
