"""Sequential, parallel, loop and custom agents, workflows, and agents called as tools."""

import pytest
from google.adk.agents import BaseAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.tools import AgentTool, FunctionTool, exit_loop
from google.adk.workflow import START, JoinNode, RetryConfig, Workflow

import hopguard
from hopguard import Constraint, HandoffRefused, HopLimitExceeded, PingPongDetected
from hopguard.testing.conformance.teams import bouncing, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Pass, Say, World
from tests.frameworks.google_adk.apps import briefed, serve, watched
from tests.frameworks.google_adk.driver import agent_of, driver

DELETES = {"script": [Call("delete_records")], "tools": ("delete_records",)}


def agents(world, *names):
    return [agent_of(world, name) for name in names]


def test_a_loop_agent_that_ends_is_untouched():
    world = World(Agent("writer"), Agent("critic", [Say("No.")] * 5 + [Call("exit_loop")]))
    steps = [agent_of(world, "writer"), agent_of(world, "critic", tools=[exit_loop])]
    serve(world, LoopAgent(name="loop", sub_agents=steps), make_guard(max_hops=0, max_repeats=1))
    assert [seen.agent for seen in world.seen] == ["writer", "critic"] * 6


def test_a_loop_agent_that_never_ends_stops_at_the_total():
    world = World(Agent("writer"), Agent("critic"))
    loop = LoopAgent(name="loop", sub_agents=agents(world, "writer", "critic"))
    with pytest.raises(HopLimitExceeded, match=r"'writer' to 'critic'.*max_total_hops=4"):
        serve(world, loop, make_guard(max_total_hops=4))
    assert len(world.seen) == 9


def test_parallel_branches_each_follow_their_own_agents():
    slow = Agent("b", [Call("read_records")] * 2, tools=("read_records",))
    world = World(
        Agent("plan"), Agent("a"), Agent("a2"), slow, Agent("b2", **DELETES), Agent("sum")
    )
    branches = [SequentialAgent(name=f"{n}s", sub_agents=agents(world, n, f"{n}2")) for n in "ab"]
    fan = ParallelAgent(name="fan", sub_agents=branches)
    steps = [agent_of(world, "plan"), fan, agent_of(world, "sum")]
    caught = []
    guard, hops = watched(max_hops=0, on_violation=caught.append)
    assert serve(world, SequentialAgent(name="all", sub_agents=steps), guard) == "sum is done"
    assert sorted(hops) == [("a", "a2"), ("b", "b2"), ("b2", "sum"), ("plan", "a"), ("plan", "b")]
    assert [v.path for v in caught] == [("plan", "b", "b2")]
    assert all(briefed(world, name) for name in ("a", "a2", "b", "b2", "sum"))


def test_each_parallel_agent_is_held_to_its_own_tools():
    both = {"script": [Call("read_records")], "tools": ("read_records",)}
    world, caught = World(Agent("a", **both), Agent("b", **both)), []
    guard = make_guard(max_hops=0, on_violation=caught.append)
    guard.declare("a", tools=[])
    serve(world, ParallelAgent(name="fan", sub_agents=agents(world, "a", "b")), guard)
    assert (world.ran_names, [v.sender for v in caught]) == (["read_records"], ["a"])


@pytest.mark.parametrize("kind", [SequentialAgent, ParallelAgent])
def test_a_ping_pong_inside_a_step_stops(kind):
    world = bouncing(driver)
    world = World(*world.agents.values(), Agent("other"))
    desk = agent_of(world, "triage", sub_agents=agents(world, "billing"))
    root = kind(name="all", sub_agents=[desk, agent_of(world, "other")])
    with pytest.raises(PingPongDetected):
        serve(world, root, make_guard(max_hops=20, max_repeats=2))
    assert len(world.seen_by("triage") + world.seen_by("billing")) == 5


def test_the_step_after_a_transfer_follows_its_receiver():
    world = World(Agent("triage", [Pass("billing")]), Agent("billing"), Agent("audit"))
    desk = agent_of(world, "triage", sub_agents=agents(world, "billing"))
    guard, hops = watched(max_hops=1)
    serve(world, SequentialAgent(name="all", sub_agents=[desk, agent_of(world, "audit")]), guard)
    assert hops == [("triage", "billing"), ("billing", "audit")]


@pytest.mark.parametrize("pick", [Pass, Delegate])
def test_a_pipeline_that_a_model_picks_is_one_hop_under_its_own_name(pick):
    def build():
        world = World(Agent("boss", [pick("steps")]), Agent("a"), Agent("b", **DELETES))
        steps = SequentialAgent(name="steps", sub_agents=agents(world, "a", "b"))
        how = {"sub_agents": [steps]} if pick is Pass else {"tools": [AgentTool(steps)]}
        return world, agent_of(world, "boss", **how)

    guard, hops = watched(max_hops=1)
    guard.declare("boss", hands_to=["steps"])
    world, boss = build()
    serve(world, boss, guard)
    assert (hops, world.ran) == ([("boss", "steps"), ("steps", "a"), ("a", "b")], [])
    assert briefed(world, "a") and briefed(world, "b")
    with pytest.raises(HopLimitExceeded, match="'boss' to 'steps'"):
        serve(*build(), make_guard(max_hops=0))


def test_a_custom_agents_calls_are_fixed_steps():
    class Twice(BaseAgent):
        async def _run_async_impl(self, ctx):
            found.append(hopguard.current().receiver)
            for agent in self.sub_agents * 2:
                async for event in agent.run_async(ctx):
                    yield event

    world, found = World(Agent("a"), Agent("b", **DELETES)), []
    guard, hops = watched(max_hops=0)
    serve(world, Twice(name="twice", sub_agents=agents(world, "a", "b")), guard)
    assert (found, hops, world.ran) == (["twice"], [("twice", "a"), ("a", "b"), ("a", "b")], [])


def test_a_workflows_edges_are_fixed_steps():
    world = World(Agent("plan"), Agent("a"), Agent("b", **DELETES), Agent("sum"))
    plan, a, b, total = agents(world, "plan", "a", "b", "sum")
    edges = [(START, plan, (a, b), JoinNode(name="join"), total)]
    guard, hops = watched(max_hops=0)
    assert serve(world, Workflow(name="flow", edges=edges), guard) == "sum is done"
    assert (sorted(hops), world.ran) == ([("b", "sum"), ("plan", "a"), ("plan", "b")], [])
    assert all(briefed(world, name) for name in ("a", "b", "sum"))


def test_a_workflows_cycle_stops_and_its_retries_call_no_model():
    def again(ctx):
        ctx.route = "again"
        return "Again."

    world = World(Agent("writer"), Agent("critic"))
    retries = RetryConfig(max_attempts=3, initial_delay=0)
    writer, critic = (agent_of(world, name, retry_config=retries) for name in world.agents)
    flow = Workflow(name="flow", edges=[(START, writer, critic, again), (again, {"again": writer})])
    with pytest.raises(HopLimitExceeded, match="max_total_hops=3"):
        serve(world, flow, make_guard(max_total_hops=3))
    assert len(world.seen) == 7


@pytest.mark.parametrize(("amount", "ran"), [(50, ["refund"]), (150, [])])
def test_a_tool_that_is_a_workflows_node_is_gated(amount, ran):
    def pick():
        return {"amount": amount}

    world = World(Agent("report"))
    edges = [(START, pick, FunctionTool(world.tools["refund"]), agent_of(world, "report"))]
    guard = make_guard(constraints=[Constraint("C2", "refund", when="args.amount > 100")])
    serve(world, Workflow(name="flow", edges=edges), guard)
    assert world.ran_names == ran
    assert ("did not run" in world.seen[0].text) == (not ran)


def test_a_workflows_function_is_inside_the_request():
    world, guard = World(Agent("a")), make_guard()
    delete, read = (guard.tool(world.tools[name]) for name in ("delete_records", "read_records"))

    def tidy():
        with pytest.raises(hopguard.ToolBlocked):
            delete()
        return read()

    serve(world, Workflow(name="flow", edges=[(START, tidy, agent_of(world, "a"))]), guard)
    assert world.ran_names == ["read_records"]


def boss_of(world, how):
    if how in ("single_turn", "task"):
        return agent_of(world, "boss", sub_agents=[agent_of(world, "w1", mode=how)])
    worker = AgentTool(agent_of(world, "w1"), include_plugins=how == "tool")
    return agent_of(world, "boss", tools=[worker])


def done(how):
    return Call("finish_task", {"result": "w1 is done"}) if how == "task" else Say("w1 is done")


@pytest.mark.parametrize("how", ["tool", "tool_without_plugins", "single_turn", "task"])
class TestEachWayToCallAnAgent:
    def test_it_is_one_guarded_delegation(self, how, spans):
        worker = Agent("w1", [Call("delete_records"), done(how)], tools=("delete_records",))
        world = World(Agent("boss", [Delegate("w1")]), worker)
        guard, hops = watched(max_hops=1, max_total_hops=1)
        guard.declare("w1", tools=["delete_records"])
        assert serve(world, boss_of(world, how), guard) == "boss is done"
        assert (hops, world.ran, briefed(world, "w1")) == ([("boss", "w1")], [], True)
        assert "w1 is done" in world.seen[-1].said_by("tool")
        (hop,) = [s for s in spans.get_finished_spans() if s.name.startswith("handoff")]
        assert hop.attributes["hopguard.kind"] == "delegation"

    def test_a_loop_of_them_stops(self, how):
        world = World(Agent("boss", lambda _: Delegate("w1")), Agent("w1", lambda _: done(how)))
        with pytest.raises(PingPongDetected):
            serve(world, boss_of(world, how), make_guard(max_repeats=2))
        assert len(world.seen) == 5

    def test_a_forbidden_route_is_refused(self, how):
        world, guard = World(Agent("boss", [Delegate("w1")]), Agent("w1")), make_guard()
        guard.declare("boss", hands_to=[])
        with pytest.raises(HandoffRefused):
            serve(world, boss_of(world, how), guard)
        assert len(world.seen) == 1

    def test_a_constraint_may_name_it(self, how):
        world = World(Agent("boss", [Delegate("w1")]), Agent("w1"))
        guard = make_guard(constraints=[Constraint("C2", "w1", when="args.request != ''")])
        assert serve(world, boss_of(world, how), guard) == "boss is done"
        assert not world.seen_by("w1")
        assert "did not run" in world.seen[-1].said_by("tool")


@pytest.mark.parametrize("how", ["tool", "single_turn"])
def test_delegations_side_by_side_are_no_repeats(how):
    world = World(Agent("boss", [[Delegate("w1")] * 4]), Agent("w1"))
    guard, hops = watched(max_hops=1, max_repeats=1)
    assert serve(world, boss_of(world, how), guard) == "boss is done"
    assert hops == [("boss", "w1")] * 4
    assert all(seen.said_by("user").count(REQUEST) == 1 for seen in world.seen_by("w1"))
