"""What only a Swarm or a Graph can do."""

import pytest
from strands import hooks, tool
from strands.multiagent import Status, Swarm
from strands.session import FileSessionManager, SnapshotSessionManager
from strands.storage import LocalFileStorage

import hopguard
from hopguard.testing.conformance.outcomes import outcomes
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, serve, varied
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Pass, Say, World
from tests.frameworks.strands.driver import (
    agent_for,
    answer_in,
    approvals,
    driver,
    graph_of,
    run_once,
)

SORRY = "Let me get a colleague."


def agents_of(world, **options):
    return {name: agent_for(world, name, **options) for name in world.agents}


def plain_swarm(world, **options):
    """With no hook to end a turn, so each sender's model is asked again after its handoff."""
    return Swarm(list(agents_of(world, in_swarm=True).values()), **options)


def watched(**options):
    handed = []
    return make_guard(on_handoff=handed.append, **options), handed


def paths(handed):
    return [" > ".join(package.path) for package in handed]


def test_only_an_agents_last_handoff_is_a_hop():
    world = World(
        Agent("triage", [Pass("orders"), Pass("billing", "Yours.")]),
        *map(Agent, ("orders", "billing")),
    )
    guard, handed = watched(max_total_hops=1, max_hops=1)
    assert answer_in(hopguard.instrument(plain_swarm(world), guard)(REQUEST)) == "billing is done"
    assert [(p.path, p.task) for p in handed] == [(("triage", "billing"), "Yours.")]


def test_a_model_that_only_ever_calls_the_handoff_tool_is_a_tool_loop():
    world = bouncing(driver)
    with pytest.raises(hopguard.ToolLoopDetected):
        hopguard.instrument(plain_swarm(world), make_guard(max_tool_repeats=2))(REQUEST)
    assert len(world.seen) == 4


def test_a_malformed_handoff_is_left_to_strands():
    world = handoff()
    world.entry.script = [Call("handoff_to_agent", {"agent_name": 7}), Pass("billing")]
    assert serve(driver, world, make_guard(), "sync") == "billing is done"
    assert "Validation failed" in world.seen[1].said_by("tool")


def test_a_handoff_carries_its_context():
    world = handoff()
    asked = {"agent_name": "billing", "message": "Yours.", "context": {"order": 17}}
    world.entry.script = [Call("handoff_to_agent", asked)]
    guard, handed = watched()
    serve(driver, world, guard, "sync")
    assert [(p.task, p.context) for p in handed] == [("Yours.", {"order": 17})]


def test_an_agent_may_hand_to_itself_but_not_for_ever():
    world = handoff()
    world.entry.script = [Pass("triage")]
    assert serve(driver, world, make_guard(), "sync") == "triage is done"
    world.entry.script = lambda seen: Pass("triage")
    with pytest.raises(hopguard.HopLimitExceeded):
        serve(driver, world, make_guard(), "sync")


def test_a_swarm_takes_the_guard_of_an_agent_in_it():
    swarm = driver.build(bouncing(driver))
    hopguard.instrument(swarm.nodes["billing"].executor, make_guard())
    with pytest.raises(hopguard.HopLimitExceeded):
        swarm(REQUEST)


def test_a_swarm_does_not_swallow_a_mistake_in_the_setup():
    world = handoff(hosted=True)
    with pytest.raises(hopguard.ConfigurationError, match="x_search"):
        serve(driver, world, make_guard(constraints=[{"id": "C2", "forbids": "x_*"}]), "sync")
    swarm = hopguard.instrument(driver.build(handoff()), make_guard())
    hopguard.instrument(swarm.nodes["billing"].executor, make_guard(name="other"))
    with pytest.raises(hopguard.ConfigurationError, match="only one guard"):
        swarm(REQUEST)


def test_a_swarms_spans_show_each_step_once(spans):
    serve(driver, handoff(Call("read_records")), make_guard(), "sync")
    steps = ("invoke_workflow", "invoke_agent", "execute_tool", "handoff")
    found = [span for span in spans.get_finished_spans() if span.name.split()[0] in steps]
    _, used, hop, billing, triage, workflow = found = sorted(found, key=lambda span: span.name)
    assert [span.name for span in found] == [
        "execute_tool handoff_to_agent",
        "execute_tool read_records",
        "handoff triage -> billing",
        "invoke_agent billing",
        "invoke_agent triage",
        "invoke_workflow support",
    ]
    assert len({span.context.trace_id for span in found}) == 1
    assert hop.parent.span_id == triage.context.span_id
    assert (hop.attributes["hopguard.kind"], hop.attributes["hopguard.hop"]) == ("transfer", 1)
    assert used.attributes["gen_ai.agent.name"] == "billing"
    assert billing.attributes["hopguard.verbatim"] == "present"
    assert workflow.attributes["hopguard.path"] == "triage > billing"


def test_the_last_answer_is_the_result_of_the_node_that_was_stopped():
    guard = make_guard(max_total_hops=3, fallback_message=SORRY)
    result = hopguard.instrument(driver.build(bouncing(driver, varied())), guard)(REQUEST)
    assert (result.status, answer_in(result)) == (Status.COMPLETED, SORRY)
    assert [node.node_id for node in result.node_history] == ["triage", "billing"] * 2


def test_a_pause_between_two_nodes_keeps_the_path_and_the_counts(spans):
    world, (guard, handed) = bouncing(driver), watched()
    swarm = hopguard.instrument(driver.build(world), guard)

    def ask(event):
        if event.node_id == "billing":
            event.interrupt(f"after {len(swarm.state.node_history)}")

    swarm.add_hook(ask, hooks.BeforeNodeCallEvent)
    result = swarm(REQUEST)
    with pytest.raises(hopguard.HopLimitExceeded):
        while result.interrupts:
            result = swarm(approvals(result))
    assert paths(handed)[-1] == "triage > billing > triage > billing"
    assert outcomes(spans) == ["paused", "paused", "failed"]


@pytest.mark.parametrize("style", driver.styles)
@pytest.mark.parametrize("snapshots", [True, False], ids=["snapshots", "files"])
@pytest.mark.filterwarnings("ignore:FileSessionManager is deprecated")
def test_a_swarm_resumes_from_its_session(tmp_path, snapshots, style):
    guard = make_guard()
    world = handoff(Call("refund", {"amount": 5}), Call("read_records"), forgetful=True)

    def build():
        session = (
            SnapshotSessionManager("c1", storage=LocalFileStorage(str(tmp_path)))
            if snapshots
            else FileSessionManager("c1", str(tmp_path))
        )
        swarm = driver.build(world, confirm=("refund",), session_manager=session)
        return hopguard.instrument(swarm, guard)

    with guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "read_*"}]):
        paused = build()(REQUEST)
    assert answer_in(run_once(build(), approvals(paused), style)) == "billing is done"
    assert REQUEST in world.seen[-1].text
    assert world.ran_names == ["refund"]


@pytest.mark.parametrize(
    "edges",
    [
        [("a", "b"), ("b", "a")],
        [("a", "b"), ("b", "a", lambda state: True)],
        [("a", "b"), ("b", "b")],
    ],
    ids=["fixed", "conditional", "to_itself"],
)
@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
def test_a_graphs_cycle_stops(edges, named):
    world = World(Agent("a"), Agent("b"))
    nodes = {key: agent_for(world, key, name=key if named else None) for key in world.agents}
    graph = hopguard.instrument(graph_of(nodes, *edges, entry="a"), make_guard(max_total_hops=4))
    with pytest.raises(hopguard.HopLimitExceeded) as caught:
        graph(REQUEST)
    assert caught.value.path[:2] == ("a", "b")
    assert len(world.seen) <= 10


def test_a_writer_may_revise_for_its_critic():
    world = World(Agent("writer"), Agent("critic", [Say("Again."), Say("Again."), Say("Good.")]))
    again = ("critic", "writer", lambda state: "Again" in str(state.results["critic"].result))
    graph = graph_of(agents_of(world), ("writer", "critic"), again, entry="writer")
    assert answer_in(hopguard.instrument(graph, make_guard())(REQUEST)) == "Good."


def test_branches_each_follow_their_own_node():
    world, (guard, handed) = World(*map(Agent, "abcde")), watched(max_hops=1, max_total_hops=4)
    graph = graph_of(agents_of(world), *map(tuple, ("ab", "ac", "bd", "ce")))
    assert hopguard.instrument(graph, guard)(REQUEST).status is Status.COMPLETED
    assert sorted(paths(handed)) == ["a > b", "a > b > d", "a > c", "a > c > e"]


def test_a_node_that_no_hook_sees_is_warned_of(caplog):
    world = World(Agent("a"), Agent("far"))
    nodes = agents_of(world)
    far = agent_for(world, "far")

    class Remote:
        invoke_async, stream_async, __call__ = far.invoke_async, far.stream_async, far.__call__

    hopguard.instrument(graph_of(nodes, ("a", "far")), make_guard())(REQUEST)
    assert "runs elsewhere" not in caplog.text
    hopguard.instrument(graph_of({**nodes, "far": Remote()}, ("a", "far")), make_guard())(REQUEST)
    assert caplog.text.count("'far' runs elsewhere") == 1


def test_a_swarm_in_a_graph_is_on_the_graphs_path():
    inner, outer = handoff(Call("delete_records")), World(Agent("first"), Agent("last"))
    nodes = {**agents_of(outer), "desk": driver.build(inner)}
    guard, handed = watched(max_hops=1, max_total_hops=3)
    hopguard.instrument(graph_of(nodes, ("first", "desk"), ("desk", "last")), guard)(REQUEST)
    assert (paths(handed)[-1], inner.ran) == ("first > triage > billing > last", [])


def test_a_swarm_that_a_tool_runs_is_a_delegation():
    inner, outer = handoff(Call("delete_records")), World(Agent("boss", [Call("ask_desk")]))

    @tool
    def ask_desk() -> str:
        """Ask the desk."""
        return answer_in(driver.build(inner)("Tidy."))

    guard, handed = watched()
    hopguard.instrument(agent_for(outer, "boss", tools=[ask_desk]), guard)(REQUEST)
    assert (paths(handed), inner.ran) == (["boss > triage", "boss > triage > billing"], [])
    assert REQUEST in inner.seen_by("billing")[0].text


def test_a_graph_that_pauses_in_one_branch_counts_each_hop_once():
    world = World(
        Agent("a"),
        Agent("b", [Call("refund", {"amount": 5})], ("refund",)),
        Agent("c"),
        Agent("d", [Call("read_records")], ("read_records",)),
    )
    nodes, (guard, handed) = agents_of(world), watched()
    nodes["b"].add_hook(lambda event: event.interrupt("approval"), hooks.BeforeToolCallEvent)
    graph = hopguard.instrument(graph_of(nodes, *map(tuple, ("ab", "ac", "bd"))), guard)
    with guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "read_*"}]):
        paused = graph(REQUEST)
    assert answer_in(graph(approvals(paused))) == "d is done"
    assert (sorted(paths(handed)), world.ran_names) == (["a > b", "a > b > d", "a > c"], ["refund"])
