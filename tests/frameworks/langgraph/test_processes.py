"""A thread that guards with one store take in turn, as processes do."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

import hopguard
from hopguard.testing.conformance.outcomes import ProviderDown, outcomes
from hopguard.testing.conformance.processes import LOST, RULES, shared
from hopguard.testing.conformance.teams import handoff, make_guard, warnings_of
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Pass, Say, World
from tests.frameworks.langgraph.driver import APPROVE, ask, build_agent, driver
from tests.frameworks.langgraph.graphs import THREAD, builder_of, speaker

REFUND = Call("refund", {"amount": 5})


def two_processes(builder, **options):
    saver, options = InMemorySaver(), {**shared(), **options}
    guards = [make_guard(**options) for _ in range(2)]
    return guards[0], *(hopguard.instrument(builder.compile(saver), guard) for guard in guards)


def test_the_sender_is_known_after_a_pause_in_a_plain_node(caplog):
    world, handed = World(Agent("a"), Agent("b")), []
    nodes = {"a": speaker(world, "a"), "ask": lambda _: interrupt("?"), "b": speaker(world, "b")}
    builder = builder_of(nodes, ("a", "ask"), ("ask", "b"))
    _, first, second = two_processes(builder, on_handoff=handed.append)
    first.invoke(ask(REQUEST), THREAD)
    second.invoke(Command(resume={"messages": []}), THREAD)
    assert [package.path for package in handed] == [("a", "b")]
    assert warnings_of(caplog, LOST) == []


def test_a_process_goes_on_from_where_another_has_got_to():
    world, caught = handoff(REFUND, Call("read_records")), []
    world.entry.tools, world.entry.script = ("refund",), [REFUND, Pass("billing")]
    builder = driver.team(world, confirm=("refund",)).graph.builder
    guard, first, second = two_processes(builder, on_violation=caught.append)
    with guard.request(REQUEST, constraints=RULES):
        first.invoke(ask(REQUEST), THREAD)
    second.invoke(APPROVE, THREAD)
    first.invoke(APPROVE, THREAD)
    assert [(v.constraint_ids, v.path) for v in caught] == [(("R1",), ("triage", "billing"))]


def test_a_turn_that_came_in_a_command_keeps_its_constraints(caplog):
    world = World(
        Agent("a", [Say("Yes?"), REFUND, Call("read_records")], ("refund", "read_records"))
    )
    nodes = {"a": build_agent(world, "a", confirm=("refund",))}
    guard, first, second = two_processes(builder_of(nodes))
    first.invoke(ask("Hello."), THREAD)
    with guard.request(REQUEST, constraints=RULES):
        first.invoke(Command(update=ask(REQUEST), goto="a"), THREAD)
    second.invoke(APPROVE, THREAD)
    assert (world.ran_names, warnings_of(caplog, LOST)) == (["refund"], [])


def test_a_retry_or_a_replay_is_no_lost_pause(caplog):
    def down_once(seen):
        if len(world.seen) == 1:
            raise ProviderDown
        return Say("Done.")

    world = World(Agent("a", down_once))
    _, graph, _ = two_processes(builder_of({"a": speaker(world, "a")}))
    with pytest.raises(ProviderDown):
        graph.invoke(ask(REQUEST), THREAD)
    graph.invoke(None, THREAD)
    graph.invoke(None, list(graph.get_state_history(THREAD))[1].config)
    assert (len(world.seen), warnings_of(caplog, LOST)) == (3, [])


def test_a_stream_that_is_left_at_its_interrupt_is_paused(spans):
    app = driver.instrument(driver.team(handoff(REFUND), confirm=("refund",)), make_guard())
    stream = app.graph.stream(ask(REQUEST), THREAD)
    next(update for update in stream if "__interrupt__" in update)
    stream.close()
    assert outcomes(spans) == ["paused"]
