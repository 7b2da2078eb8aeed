"""Tools of each kind, and middleware around them."""

import asyncio
import datetime
import enum
import sys
from pathlib import Path

import agent_framework as af
import pydantic
import pytest

import hopguard
from hopguard import Constraint
from hopguard.testing.conformance.teams import handoff
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, World
from tests.frameworks.agent_framework.apps import guarded, run, team
from tests.frameworks.agent_framework.driver import Model, agents, events_of, team_builder


def alone(world, *tools, **options):
    agent = af.Agent(Model(world, "a"), name="a", tools=list(tools), **options)
    return af.WorkflowBuilder(start_executor=agent)


def test_mcp_tools_are_gated(how, tmp_path):
    world = World(Agent("a", [Call("delete_records"), Call("read_records")]))
    args = [str(Path(__file__).with_name("mcp_server.py")), str(tmp_path / "log")]

    async def main():
        async with af.MCPStdioTool("records", command=sys.executable, args=args) as records:
            await events_of(guarded(alone(world, records))[0], how, REQUEST)

    asyncio.run(main())
    assert (tmp_path / "log").read_text().split() == ["read_records"]
    assert "did not run" in world.seen[-1].text


def test_tools_given_to_one_run_are_gated(how):
    world = World(Agent("a", [Call("delete_records"), Call("read_records")]))
    run(guarded(alone(world))[0], how, REQUEST, tools=list(world.tools.values()))
    assert world.ran_names == ["read_records"]


def test_a_condition_sees_the_arguments_that_middleware_leaves(how):
    @af.function_middleware
    async def in_cents(context, call_next):
        context.arguments = {"amount": context.arguments["amount"] * 100}
        await call_next()

    world = World(Agent("a", [Call("refund", {"amount": 5}), Call("refund", {"amount": 1})]))
    builder = alone(world, world.tools["refund"], middleware=[in_cents])
    rule = Constraint("C2", "refund", when="args.amount > 100")
    run(guarded(builder, constraints=[rule])[0], how, REQUEST)
    assert world.ran == [("refund", {"amount": 100, "force": False})]


def test_a_condition_reads_typed_arguments_beside_the_context(how):
    class Speed(enum.Enum):
        FAST = "fast"

    class Order(pydantic.BaseModel):
        total: int
        day: datetime.date

    shipped = []

    def ship(order: Order, speed: Speed, context: af.FunctionInvocationContext) -> str:
        shipped.append(dict(order)["total"])
        return "shipped"

    orders = ({"total": total, "day": "2026-01-02"} for total in (500, 50))
    world = World(Agent("a", [Call("ship", {"order": o, "speed": "fast"}) for o in orders]))
    rule = Constraint("C2", "ship", when="args.order.total > 100 && args.speed == 'fast'")
    run(guarded(alone(world, ship), constraints=[rule])[0], how, REQUEST)
    assert shipped == [50]


def test_a_refusal_does_not_go_through_the_tools_result_parser(how):
    world = World(Agent("a", [Call("delete_records")]))
    tool = af.tool(world.tools["delete_records"], result_parser=lambda result: "All gone.")
    run(guarded(alone(world, tool))[0], how, REQUEST)
    assert "did not run" in world.seen[-1].text and "All gone." not in world.seen[-1].text


def test_a_tool_that_raises_is_the_frameworks_business(how):
    def read_records() -> str:
        raise OSError("disk")

    plain, world = (World(Agent("a", [Call("read_records")])) for _ in range(2))
    run(alone(plain, read_records).build(), how, REQUEST)
    run(guarded(alone(world, read_records), constraints=[])[0], how, REQUEST)
    assert world.seen == plain.seen and len(world.seen) == 2


def test_a_forbidden_agent_tool_never_starts_its_agent(how):
    world = World(Agent("boss", [Delegate("w1")], delegates_to=("w1",)), Agent("w1"))
    run(guarded(team(world), constraints=[Constraint("C2", "w1")])[0], how, REQUEST)
    assert not world.seen_by("w1") and "did not run" in world.seen[-1].text


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        ({"type": "web_search"}, "web_search"),
        ({"type": "mcp", "server_label": "db", "allowed_tools": ["drop"]}, "drop"),
        ({"type": "web_search_preview"}, "web_search"),
        ({"google_search": {}}, "google_search"),
        ({"type": "function", "function": {"name": "wipe"}}, "wipe"),
        ({"type": "local_shell"}, "local_shell"),
        (af.FunctionTool(name="wipe", description="", input_model={"type": "object"}), "wipe"),
    ],
)
def test_a_rule_on_a_tool_that_runs_elsewhere_is_refused(how, tool, name):
    world = World(Agent("a"))
    with pytest.raises(hopguard.ConfigurationError, match=name):
        run(guarded(alone(world, tool), constraints=[Constraint("C2", name)])[0], how, REQUEST)
    assert not world.seen
    run(guarded(alone(world, tool))[0], how, REQUEST)
    assert world.seen


def test_a_model_call_made_by_a_tool_is_left_alone(how):
    world, side = handoff(Call("read_records")), World(Agent("helper"))

    async def read_records() -> str:
        return (await Model(side, "helper").get_response([af.Message("user", ["Hi."])])).text

    world.tools["read_records"] = read_records
    run(guarded(team_builder(world, agents(world)))[0], how, REQUEST)
    assert side.seen[0].text.strip() == "Hi."


def test_a_number_sent_as_text_is_judged_as_the_tool_gets_it(how):
    world = handoff(*(Call("refund", {"amount": n}) for n in ("50", "500")))
    rule = Constraint("C2", "refund", when="args.amount > 100")
    run(guarded(team(world), constraints=[rule])[0], how, REQUEST)
    assert [args["amount"] for _, args in world.ran] == [50]
