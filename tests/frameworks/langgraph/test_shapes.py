"""Hand-built graphs: edges, commands, fan-out and supervisors."""

import pytest
from langgraph.graph import END
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send
from langgraph_supervisor import create_handoff_tool, create_supervisor

from hopguard import HandoffRefused, HopLimitExceeded, PingPongDetected, UnknownReceiver
from hopguard.testing.conformance.teams import bouncing, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Delegate, Pass, World
from tests.frameworks.langgraph.driver import Model, ask, build_agent, driver
from tests.frameworks.langgraph.graphs import (
    both,
    builder_of,
    commander,
    commanders,
    last_word,
    saying,
    serve,
    speaker,
    tool_loop,
)


def routed(world):
    builder = builder_of({name: speaker(world, name) for name in world.agents})
    for name in world.agents:
        builder.add_conditional_edges(name, last_word)
    return builder


@both
@pytest.mark.parametrize("build", [commanders, routed])
class TestChosenSteps:
    def test_a_hand_back_passes(self, build, style):
        request = serve(build(saying(a=["b"], b=["a"])).compile(), style, max_repeats=2)
        assert (request.path, request.hops) == (("a", "b", "a"), 2)

    def test_a_loop_stops_at_max_hops(self, build, style):
        world = saying(a="b", b="a")
        with pytest.raises(HopLimitExceeded, match="max_hops=3"):
            serve(build(world).compile(), style)
        assert len(world.seen) == 4

    def test_a_ping_pong_stops(self, build, style):
        world = saying(a="b", b="a")
        with pytest.raises(PingPongDetected):
            serve(build(world).compile(), style, max_hops=20, max_repeats=2)
        assert len(world.seen) == 5

    def test_a_typo_is_reported(self, build, style):
        with pytest.raises(UnknownReceiver, match="Did you mean 'billing'"):
            serve(build(saying(a="biling", billing=[])).compile(), style)

    def test_a_typo_is_only_recorded_in_observe_mode(self, build, style):
        request = serve(build(saying(a="biling", billing=[])).compile(), style, mode="observe")
        assert [v.rule for v in request.violations] == ["unknown_receiver"]

    def test_a_node_that_goes_to_itself_makes_no_hop(self, build, style):
        assert serve(build(saying(a=["a"] * 6)).compile(), style, max_repeats=2).hops == 0


def test_a_choice_counts_through_a_node_that_is_no_agent():
    world, guard = saying(a=["b"], b=[]), make_guard()
    guard.declare("a", hands_to=[])
    nodes = {"a": speaker(world, "a"), "log": lambda _: {}, "b": speaker(world, "b")}
    graph = builder_of(nodes, ("a", "log")).add_conditional_edges("log", last_word).compile()
    with pytest.raises(HandoffRefused, match="'a' to 'b'"):
        serve(graph, guard=guard)


def test_a_cycle_of_static_edges_stops_at_the_total():
    world = saying(a=[], b=[])
    graph = builder_of({n: speaker(world, n) for n in "ab"}, ("a", "b"), ("b", "a")).compile()
    with pytest.raises(HopLimitExceeded, match="max_total_hops=5"):
        serve(graph, max_total_hops=5)


def supervised_by_commands(world):
    builder = builder_of({"boss": commander(world, "boss")})
    builder.nodes["boss"].ends = ("w1", "w2", END)
    for name in ("w1", "w2"):
        builder.add_node(name, commander(world, name), destinations=("boss",))
    return builder.compile()


def test_a_worker_whose_only_destination_is_its_supervisor_returns():
    world = saying(boss=["w1", "w2", "w1", "w2"], w1="boss", w2="boss")
    assert serve(supervised_by_commands(world), max_hops=1).hops == 4
    with pytest.raises(PingPongDetected):
        serve(supervised_by_commands(saying(boss="w1", w1="boss", w2="boss")), max_repeats=2)


def test_a_swarm_whose_spokes_can_only_hand_back_is_still_bounded_by_max_hops():
    world = bouncing(driver)
    world.agents["orders"] = Agent("orders")
    world.entry.passes_to += ("orders",)
    with pytest.raises(HopLimitExceeded, match="max_hops=3"):
        serve(driver.team(world).graph)


def fan_out(world, count, target="work"):
    nodes = {name: speaker(world, name) for name in ("plan", "work", "merge")}
    return (
        builder_of(nodes, ("work", "merge"))
        .add_conditional_edges(
            "plan", lambda _: [Send(target, ask("A part.")) for _ in range(count)]
        )
        .compile()
    )


@both
def test_sends_are_side_by_side_and_each_gets_the_request(style):
    world = saying(plan=[], work=[], merge=[])
    request = serve(fan_out(world, 12), style, max_hops=1, max_repeats=1)
    assert (request.path, request.hops) == (("plan", "work", "merge"), 13)
    assert [seen.said_by("user").count(REQUEST) for seen in world.seen_by("work")] == [1] * 12


@both
def test_sends_draw_on_the_total(style):
    world = saying(plan=[], work=[], merge=[])
    with pytest.raises(HopLimitExceeded):
        serve(fan_out(world, 12), style, max_total_hops=5)
    assert len(world.seen_by("work")) <= 5


def test_a_send_to_nobody_is_reported():
    with pytest.raises(UnknownReceiver, match="wrok"):
        serve(fan_out(saying(plan=[], work=[], merge=[]), 2, "wrok"))


@both
def test_branches_of_unequal_length_join_once(style):
    world = saying(a=[], b=[], c=[], c2=[], d=[])
    edges = ("a", "b"), ("a", "c"), ("c", "c2"), (["b", "c2"], "d")
    graph = builder_of({n: speaker(world, n) for n in world.agents}, *edges).compile()
    request = serve(graph, style, max_hops=0)
    assert (request.path, request.hops) == (("a", "c", "c2", "d"), 4)


@pytest.mark.parametrize("barred", ["b", "c"])
def test_each_sender_to_a_join_has_its_route_checked(barred):
    world, guard = saying(a=[], b="d", c="d", d=[]), make_guard()
    guard.declare(barred, hands_to=[])
    builder = builder_of({n: commander(world, n) for n in world.agents}, ("a", "b"), ("a", "c"))
    with pytest.raises(HandoffRefused, match=f"'{barred}' to 'd'"):
        serve(builder.compile(), guard=guard)


@both
def test_handoff_tools_may_send_to_workers_side_by_side(style):
    world = World(Agent("boss", [[Pass("w1"), Pass("w2")]]), Agent("w1"), Agent("w2"))
    handoffs = ToolNode([create_handoff_tool(agent_name=name) for name in ("w1", "w2")])
    nodes = {name: speaker(world, name) for name in world.agents}
    nodes["boss"] = tool_loop(world, "boss", tools=handoffs).compile()
    graph = builder_of(nodes, ("w1", "boss"), ("w2", "boss")).compile()
    assert serve(graph, style, max_hops=1).hops == 2
    assert sorted(seen.agent for seen in world.seen) == ["boss", "boss", "w1", "w2"]


@pytest.mark.filterwarnings("ignore:create_react_agent")
def test_a_supervisor_of_supervisors_is_as_deep_as_its_tree():
    world = World(
        Agent("top", [Delegate("team"), Delegate("team")]),
        Agent("lead", [Delegate("w1"), Delegate("w2")]),
        Agent("w1"),
        Agent("w2"),
    )

    def supervise(name, workers):
        model = Model(world=world, agent=name, supervises=True)
        return create_supervisor(workers, model=model, supervisor_name=name)

    team = supervise("lead", [build_agent(world, n) for n in ("w1", "w2")]).compile(name="team")
    request = serve(supervise("top", [team]).compile(), max_hops=2)
    assert (request.path, request.hops) == (("top", "lead", "w1"), 4)


@both
def test_agents_called_side_by_side_as_tools_are_no_repeats(style):
    world = World(Agent("boss", [[Delegate("w1")] * 2], delegates_to=("w1",)), Agent("w1"))
    assert serve(build_agent(world, "boss"), style, max_hops=1, max_repeats=2).hops == 2


@both
@pytest.mark.parametrize("prebuilt", [False, True])
def test_a_node_that_runs_a_worker_and_goes_back_to_its_supervisor_gets_no_deeper(style, prebuilt):
    world = saying(boss=["work"] * 5, w1=[])
    worker = build_agent(world, "w1")

    def work(state):
        worker.invoke(state)
        return Command(goto="boss")

    boss = build_agent(world, "boss") if prebuilt else speaker(world, "boss")
    builder = builder_of({"boss": boss, "work": work}).add_conditional_edges("boss", last_word)
    request = serve(builder.compile(), style, max_hops=1)
    assert (request.path, request.hops) == (("boss", "w1"), 5)


def test_two_nodes_that_each_run_an_agent_are_still_bounded_by_max_hops():
    world = saying(a=[], b=[])

    def node(name, other):
        agent = build_agent(world, name)
        return lambda state: Command(goto=other, update=agent.invoke(state))

    with pytest.raises(HopLimitExceeded, match="max_hops=3"):
        serve(builder_of({"a": node("a", "b"), "b": node("b", "a")}).compile())
