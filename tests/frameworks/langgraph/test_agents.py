"""What is an agent: subgraphs, declared nodes, handoff tools and the functional API."""

import logging

import pytest
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.types import Command, RetryPolicy
from pydantic import BaseModel

import hopguard
from hopguard import HandoffRefused, HopLimitExceeded, PingPongDetected
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import RULE, Agent, Call, Pass, World
from tests.frameworks.langgraph.driver import build_agent, driver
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


@both
def test_a_loop_inside_a_subgraph_is_seen(style):
    world = saying(boss=[], a="b", b="a")
    team = builder_of({n: commander(world, n) for n in "ab"}).compile()
    graph = builder_of({"boss": speaker(world, "boss"), "team": team}, ("boss", "team")).compile()
    with pytest.raises(HopLimitExceeded, match="boss > team/a > team/b > team/a"):
        serve(graph, style)


def two_tool_loops(world):
    nodes = {name: tool_loop(world, name).compile() for name in world.agents}
    builder = builder_of(nodes)
    for name in nodes:
        builder.add_conditional_edges(name, last_word)
    return builder.compile()


def test_subgraphs_whose_nodes_have_the_same_name_are_told_apart():
    with pytest.raises(HopLimitExceeded, match="a/model > b/model > a/model"):
        serve(two_tool_loops(saying(a="b", b="a")))


def test_namesakes_that_the_guard_knows_still_make_hops():
    with pytest.raises(HopLimitExceeded, match="model > model"):
        serve(two_tool_loops(saying(a="b", b="a")), agents=["model"])


@both
def test_a_declared_subgraph_is_one_agent_with_its_rules(style):
    world, guard = saying(a=["b"], b=[]), make_guard()
    world.agents["b"].script = [Call("refund", {"amount": 1}), Call("read_records")]
    guard.declare("a")
    guard.declare("b", tools=["read_*"])
    request = serve(two_tool_loops(world), style, guard)
    assert (request.path, request.hops, world.ran_names) == (("a", "b"), 1, ["read_records"])
    assert all(RULE in seen.text for seen in world.seen_by("b"))


def test_a_glob_does_not_make_a_tool_node_an_agent():
    world = World(Agent("a", [Call("read_records")] * 5))
    assert serve(tool_loop(world, "a").compile(), agents=["*"]).path == ("model",)


def sdk_loop():
    nodes = {"a": lambda _: Command(goto="b"), "b": lambda _: Command(goto="a")}
    return builder_of(nodes).compile()


@both
def test_nodes_that_call_no_chat_model_are_agents_when_named(style):
    with pytest.raises(HopLimitExceeded, match="a > b > a"):
        serve(sdk_loop(), style, agents=["a", "b"])


def test_only_a_run_with_no_agent_warns(caplog):
    with caplog.at_level(logging.WARNING, "hopguard"):
        serve(commanders(saying(a=[])).compile())
        assert not caplog.text
        serve(builder_of({"a": lambda _: {}}).compile())
    assert "Guard(agents=[...])" in caplog.text


@both
def test_a_decorated_node_counts_once(style, spans):
    world, guard = saying(a=["b"], b=[]), make_guard(max_hops=1)
    nodes = {name: guard.agent(commander(world, name), name=name) for name in "ab"}
    request = serve(builder_of(nodes).compile(), style, guard)
    assert (request.path, request.hops) == (("a", "b"), 1)
    assert RULE in world.seen_by("b")[0].text
    assert [s.name for s in spans.get_finished_spans()].count("invoke_agent b") == 1


def test_a_retried_node_is_no_hop():
    world, failures = saying(a=["b"], b=[]), [ConnectionError()] * 2

    def flaky(state):
        update = speaker(world, "b")(state)
        if failures:
            raise failures.pop()
        return update

    builder = builder_of({"a": commander(world, "a")})
    builder.add_node("b", flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    assert (serve(builder.compile()).hops, len(world.seen_by("b"))) == (1, 3)


class Case(BaseModel):
    order: int


def custom_swarm(world):
    def agent(name, other):
        @tool
        def escalate(order: int = 0) -> Command:
            """Pass the job on."""
            return Command(goto=other, graph=Command.PARENT)

        return build_agent(world, name, extra=[escalate])

    return builder_of({"a": agent("a", "b"), "b": agent("b", "a")}).compile()


@both
def test_a_hand_written_handoff_tool_is_no_progress(style):
    world = World(*(Agent(name, lambda _: Call("escalate")) for name in "ab"))
    with pytest.raises(PingPongDetected):
        serve(custom_swarm(world), style, max_hops=20, max_repeats=2)
    assert len(world.seen) == 5


def test_a_handoff_tools_arguments_are_the_receivers_input():
    handed = []
    guard = make_guard(on_handoff=handed.append)
    guard.declare("b", input_type=Case)
    serve(
        custom_swarm(World(Agent("a", [Call("escalate", {"order": 7})]), Agent("b"))), guard=guard
    )
    assert handed[0].input == Case(order=7)
    with pytest.raises(HandoffRefused, match="no valid Case"):
        serve(custom_swarm(World(Agent("a", [Call("escalate")]), Agent("b"))), guard=guard)


def test_a_transfer_to_itself_is_a_hop():
    world = World(Agent("a", lambda _: Pass("a"), passes_to=("a",)))
    with pytest.raises(HopLimitExceeded, match="a > a > a"):
        serve(driver.team(world).graph)


def test_a_model_may_recover_from_a_transfer_tool_that_is_anothers():
    assert serve(driver.team(handoff(Pass("triage"))).graph).violations == ()


def test_a_node_that_runs_agents_in_a_loop_is_bounded():
    world = saying(a=[], b=[])
    agents = [build_agent(world, name) for name in "ab"]

    def loop(state):
        for agent in agents * 10:
            agent.invoke(state)

    with pytest.raises(HopLimitExceeded, match="a > b > a"):
        serve(builder_of({"loop": loop}).compile())


@both
def test_the_functional_api_is_guarded(style):
    world = World(Agent("a", [Call("delete_records")]), Agent("b"))
    a, b = (task(name=n)(speaker(world, n)) for n in "ab")
    use = task(name="use")(lambda call: tool(world.tools[call["name"]]).invoke(call))

    def flow(state):
        use(a(state).result()["messages"][0].tool_calls[0]).result()
        for step in [b, a] * 10:
            step(state).result()

    async def aflow(state):
        await use((await a(state))["messages"][0].tool_calls[0])
        for step in [b, a] * 10:
            await step(state)

    caught = []
    with pytest.raises(HopLimitExceeded, match="Path: a > b > a"):
        serve(entrypoint()(flow if style == "sync" else aflow), style, on_violation=caught.append)
    assert (world.ran, caught[0].rule, caught[0].sender) == ([], "tool_blocked", "a")


def test_a_guarded_graph_inside_another_is_counted_once():
    world, guard = handoff(), make_guard()
    inner = hopguard.instrument(driver.team(world).graph, guard)
    request = serve(builder_of({"desk": inner}).compile(), guard=guard)
    assert (request.path, request.hops) == (("triage", "billing"), 1)
