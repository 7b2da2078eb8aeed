"""Checkpointers: the user's words in a thread, interrupts and resumes."""

import asyncio
from contextlib import aclosing

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command, interrupt
from opentelemetry.trace import StatusCode

import hopguard
from hopguard import HandoffRefused, HopLimitExceeded
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Pass, World
from tests.frameworks.langgraph.driver import APPROVE, ask, build_agent, driver
from tests.frameworks.langgraph.graphs import (
    THREAD,
    both,
    builder_of,
    commander,
    commanders,
    last_word,
    saying,
    speaker,
    tool_loop,
)


def guarded(builder, guard=None, saver=None, **options):
    graph = builder.compile(saver or InMemorySaver(), **options)
    return hopguard.instrument(graph, guard or make_guard())


def paraphrasing(world):
    def a(state):
        speaker(world, "a")(state)
        gone = [RemoveMessage(m.id) for m in state["messages"]]
        return {"messages": [*gone, HumanMessage("A paraphrase.")]}

    return builder_of({"a": a, "b": speaker(world, "b")}, ("a", "b"))


def words(handed):
    return [(*package.earlier, package.request) for package in handed]


def test_the_users_words_come_from_the_threads_inputs(tmp_path):
    handed = []
    guard = make_guard(on_handoff=handed.append)
    with SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        graph = guarded(paraphrasing(saying(a=[], b=[])), guard, saver, interrupt_before=["b"])
        for given in (ask("one"), None, ask("two"), None):
            graph.invoke(given, THREAD)
        for given in (ask("another user"), None):
            graph.invoke(given, {"configurable": {"thread_id": "t2"}})
    assert words(handed) == [("one",), ("one", "two"), ("another user",)]


def test_a_checkpointer_that_is_only_async_works(tmp_path):
    handed = []

    async def main():
        async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
            guard = make_guard(on_handoff=handed.append)
            graph = guarded(paraphrasing(saying(a=[], b=[])), guard, saver, interrupt_after=["a"])
            for given in (ask("one"), None, ask("two"), None):
                await graph.ainvoke(given, THREAD)

    asyncio.run(main())
    assert words(handed) == [("one",), ("one", "two")]


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_resent_conversation_is_not_doubled(durability):
    world, handed = saying(a=[], b=[]), []
    builder = builder_of({n: speaker(world, n) for n in "ab"}, ("a", "b"))
    graph = guarded(builder, make_guard(on_handoff=handed.append))
    state = graph.invoke(ask("one"), THREAD, durability=durability)
    graph.invoke({"messages": [*state["messages"], "two"]}, THREAD, durability=durability)
    graph.invoke(ask("two"), THREAD, durability=durability)
    assert words(handed) == [("one",), ("one", "two"), ("one", "two", "two")]


def test_a_fork_has_only_the_turns_of_its_own_past():
    world, handed = saying(a=[], b=[]), []
    builder = builder_of({n: speaker(world, n) for n in "ab"}, ("a", "b"))
    graph = guarded(builder, make_guard(on_handoff=handed.append))
    graph.invoke(ask("one"), THREAD)
    after_one = graph.get_state(THREAD).config
    graph.invoke(ask("dropped"), THREAD)
    graph.invoke(ask("edited"), after_one)
    graph.invoke(ask("next"), THREAD)
    assert words(handed)[2:] == [("one", "edited"), ("one", "edited", "next")]


@both
def test_a_loop_is_bounded_across_pauses(style):
    world = saying(a="b", b="a")
    graph = guarded(commanders(world), interrupt_before=["a", "b"])
    with pytest.raises(HopLimitExceeded, match="a > b > a > b > a"):
        for given in (ask(REQUEST), *[None] * 10):
            driver.once(graph, given, style, THREAD)
    assert len(world.seen) == 4


@both
def test_a_route_is_checked_after_a_pause_between_two_agents(style):
    world, guard = saying(a="b", b=[]), make_guard()
    guard.declare("a", hands_to=[])
    nodes = {"a": speaker(world, "a"), "review": lambda _: interrupt("?") and {}}
    builder = builder_of({**nodes, "b": speaker(world, "b")}, ("a", "review"))
    graph = guarded(builder.add_conditional_edges("review", last_word), guard)
    driver.once(graph, ask(REQUEST), style, THREAD)
    with pytest.raises(HandoffRefused, match="'a' to 'b'"):
        driver.once(graph, Command(resume=True), style, THREAD)


@both
@pytest.mark.parametrize("same_process", [True, False])
def test_a_paused_tool_call_is_still_its_agents(style, same_process):
    world, saver, caught = World(Agent("a", [Call("refund", {"amount": 1})])), InMemorySaver(), []

    def start():
        guard = make_guard(on_violation=caught.append)
        guard.declare("model", tools=["read_*"])
        return guarded(tool_loop(world, "a"), guard, saver, interrupt_before=["tools"])

    graph = start()
    driver.once(graph, ask(REQUEST), style, THREAD)
    driver.once(graph if same_process else start(), None, style, THREAD)
    assert (world.ran, [(v.rule, v.sender) for v in caught]) == (
        [],
        [("tool_not_allowed", "model")],
    )


def test_two_checkpointers_with_one_thread_id_share_nothing():
    guard, caught, graphs = make_guard(on_violation=lambda v: caught.append(v.sender)), [], {}
    for name in ("ann", "bob"):
        world = World(Agent("a", [Call("delete_records")]))
        graphs[world] = guarded(tool_loop(world, "a", name), guard, interrupt_before=["tools"])
        graphs[world].invoke(ask(f"I am {name}."), THREAD)
    for graph in graphs.values():
        graph.invoke(None, THREAD)
    assert caught == ["ann", "bob"]
    told = [world.seen[-1].said_by("user") for world in graphs]
    assert ["bob" in told[0], "ann" in told[1]] == [False, False]


def test_a_pause_outlasts_the_graph_and_its_checkpointer(tmp_path):
    world, guard = saying(a="b", b="a"), make_guard()
    with pytest.raises(HopLimitExceeded, match="a > b > a > b > a"):
        for given in (ask(REQUEST), *[None] * 10):
            with SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
                graph = guarded(commanders(world), guard, saver, interrupt_before=["a", "b"])
                graph.invoke(given, THREAD)


def test_a_swarm_resumed_in_another_process_has_the_request():
    world = handoff(Call("refund", {"amount": 5}), Call("delete_records"), forgetful=True)
    builder, saver = driver.team(world, confirm=("refund",)).graph.builder, InMemorySaver()
    guarded(builder, saver=saver).invoke(ask(REQUEST), THREAD)
    guarded(builder, saver=saver).invoke(APPROVE, THREAD)
    assert world.ran_names == ["refund"]
    assert world.seen[-1].said_by("user").count(REQUEST) == 1


@both
def test_a_pause_inside_a_delegate_is_no_hop_and_no_error(style, spans):
    world, handed = (
        World(
            Agent("boss", [Delegate("w1")], delegates_to=("w1",)),
            Agent("w1", [Call("refund", {"amount": 5})], tools=("refund",)),
        ),
        [],
    )
    graph = build_agent(world, "boss", confirm=("refund",), checkpointer=InMemorySaver())
    hopguard.instrument(graph, make_guard(max_total_hops=1, on_handoff=handed.append))
    driver.once(graph, ask(REQUEST), style, THREAD)
    driver.once(graph, APPROVE, style, THREAD)
    assert (world.ran_names, len(handed)) == (["refund"], 1)
    assert StatusCode.ERROR not in [s.status.status_code for s in spans.get_finished_spans()]


def test_a_reader_may_resume_without_finishing_the_stream():
    world = handoff(Call("refund", {"amount": 5}), Pass("triage"), passes_to=("triage",))
    graph = driver.team(world, confirm=("refund",)).graph
    hopguard.instrument(graph, make_guard(max_hops=1))

    async def main():
        async with aclosing(graph.astream(ask(REQUEST), THREAD)) as stream:
            async for update in stream:
                if "__interrupt__" in update:
                    await graph.ainvoke(APPROVE, THREAD)

    with pytest.raises(HopLimitExceeded, match="triage > billing > triage"):
        asyncio.run(main())


def chat(world):
    def user(state):
        return Command(goto="a", update={"messages": [HumanMessage(interrupt("Your turn."))]})

    nodes = {"a": commander(world, "a"), "b": commander(world, "b"), "user": user}
    return builder_of(nodes)


@both
def test_each_reply_of_a_chat_held_by_interrupts_has_a_new_budget(style):
    world = saying(a="b", b="user")
    graph = guarded(chat(world), make_guard(max_hops=2, max_total_hops=2))
    for given in (ask(REQUEST), *(Command(resume=f"Turn {n}.") for n in range(5))):
        driver.once(graph, given, style, THREAD)
    assert len(world.seen_by("b")) == 6


def remembering(saver):
    world, handed = saying(a=[], b=[]), []
    builder = builder_of({n: speaker(world, n) for n in "ab"}, ("a", "b"))
    return guarded(builder, make_guard(on_handoff=handed.append), saver), handed


def test_a_long_thread_is_read_once_and_a_deleted_one_is_forgotten():
    class Counting(InMemorySaver):
        listed = 0

        def list(self, *args, **kwargs):
            for saved in super().list(*args, **kwargs):
                self.listed += 1
                yield saved

    saver, turns = Counting(), tuple(f"Turn {n}." for n in range(20))
    (graph, handed), (elsewhere, handed_there) = remembering(saver), remembering(saver)
    for text in turns:
        graph.invoke(ask(text), THREAD)
    assert (words(handed)[-1], saver.listed <= 2 * len(turns)) == (turns, True)
    elsewhere.invoke(ask("More."), THREAD)
    assert words(handed_there) == [(*turns, "More.")]
    saver.delete_thread("t1")
    for text in ("New.", "Again."):
        graph.invoke(ask(text), THREAD)
    assert words(handed)[-2:] == [("New.",), ("New.", "Again.")]


def test_a_checkpointer_that_cannot_list_still_serves():
    class Plain(InMemorySaver):
        list = BaseCheckpointSaver.list

    graph, handed = remembering(Plain())
    for given in (ask("one"), None, ask("two")):
        graph.invoke(given, THREAD)
    assert words(handed) == [("one",), ("one", "two")]


def test_a_run_that_failed_is_resumed_with_its_request():
    world, failures = saying(a=[], b=[]), [ZeroDivisionError()]

    def b(_):
        if failures:
            raise failures.pop()
        return speaker(world, "b")({"messages": "A part."})

    graph = guarded(builder_of({"a": speaker(world, "a"), "b": b}, ("a", "b")))
    with pytest.raises(ZeroDivisionError):
        graph.invoke(ask(REQUEST), THREAD)
    graph.invoke(None, THREAD)
    assert REQUEST in world.seen_by("b")[0].said_by("user")


def test_a_rebuilt_graph_knows_a_turn_that_came_in_a_command():
    handed, saver, builder = [], InMemorySaver(), chat(saying(a="b", b="user"))
    guard = make_guard(on_handoff=handed.append)
    for given in (ask("one"), *(Command(resume=t, update=ask(t)) for t in ("two", "three"))):
        guarded(builder, guard, saver).invoke(given, THREAD)
    assert words(handed)[-1] == ("one", "two", "three")


def test_a_reply_passed_as_an_update_is_the_new_request():
    handed = []
    graph = guarded(chat(saying(a="b", b="user")), make_guard(on_handoff=handed.append))
    graph.invoke(ask("one"), THREAD)
    graph.invoke(Command(resume="two", update=ask("two")), THREAD)
    assert words(handed) == [("one",), ("one", "two")]
    graph.invoke(Command(resume="three", update=ask("three")), THREAD)
    assert words(handed)[-1] == ("one", "two", "three")
