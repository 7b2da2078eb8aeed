"""What `instrument` takes, where the request comes from, and runs that end early."""

import asyncio
import gc
import sys
import threading
from typing import TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from opentelemetry.trace import StatusCode

import hopguard
from hopguard import ConfigurationError, HopLimitExceeded
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, World
from tests import pages
from tests.frameworks.langgraph.driver import Model, ask, build_agent, driver
from tests.frameworks.langgraph.graphs import builder_of, commanders, saying, serve, speaker


def names(spans):
    return sorted(span.name for span in spans.get_finished_spans())


def test_a_graph_that_is_not_compiled_is_refused():
    with pytest.raises(ConfigurationError, match=r"builder\.compile\(\)"):
        hopguard.instrument(commanders(saying(a=[])), make_guard())


def test_a_binding_is_guarded():
    graph = commanders(saying(a="b", b="a")).compile().with_retry(stop_after_attempt=1)
    with pytest.raises(HopLimitExceeded):
        hopguard.instrument(graph, make_guard()).invoke(ask(REQUEST))


def test_a_second_guard_is_refused():
    graph = hopguard.instrument(commanders(saying(a=[])).compile(), make_guard())
    for app in (graph, builder_of({"inner": graph}).compile()):
        with pytest.raises(ConfigurationError, match="one guard"):
            hopguard.instrument(app, make_guard(name="other"))
    hidden = [graph]
    with pytest.raises(ConfigurationError, match="one guard"):
        serve(builder_of({"inner": lambda state: hidden[0].invoke(state)}).compile())


def test_a_version_without_a_hook_is_refused(tmp_path):
    program = """
import hopguard, pytest
from langgraph.func import entrypoint
from langgraph.pregel import _runner
del _runner.arun_with_retry
with pytest.raises(hopguard.ConfigurationError, match="arun_with_retry"):
    hopguard.instrument(entrypoint()(lambda given: given), hopguard.Guard(max_hops=1))
"""
    pages.run([sys.executable, "-c", program], tmp_path)


@pytest.mark.parametrize(
    "messages",
    [
        "Hi",
        ["Hi"],
        ("user", "Hi"),
        [("system", "Be brief."), ("human", "Hi")],
        HumanMessage("Hi"),
        [HumanMessage([{"type": "text", "text": "Hi"}])],
        {"role": "user", "content": "Hi"},
    ],
)
def test_every_form_of_a_message_is_the_request(messages):
    handed = []
    graph = commanders(saying(a=["b"], b=[])).compile()
    hopguard.instrument(graph, make_guard(on_handoff=handed.append)).invoke({"messages": messages})
    assert [(p.request, p.earlier) for p in handed] == [("Hi", ())]


class Question(TypedDict):
    question: str


def test_prompt_names_the_key_that_holds_the_request():
    world = saying(a=[], b=[])
    steps = [(n, lambda _, n=n: Model(world=world, agent=n).invoke("Go.") and {}) for n in "ab"]
    graph = StateGraph(Question).add_sequence(steps).add_edge(START, "a").compile()
    with pytest.raises(ConfigurationError, match="It has question"):
        hopguard.instrument(graph, make_guard(), prompt="query")
    hopguard.instrument(graph, make_guard(), prompt="question").invoke({"question": REQUEST})
    assert REQUEST in world.seen_by("b")[0].said_by("user")


@pytest.mark.filterwarnings("ignore:.*v3")
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_event_streams_are_guarded(version):
    graph = hopguard.instrument(driver.team(bouncing(driver)).graph, make_guard())

    async def main():
        events = graph.astream_events(ask(REQUEST), version=version)
        async for _ in await events if version == "v3" else events:
            pass

    with pytest.raises(HopLimitExceeded):
        asyncio.run(main())


def test_the_reader_of_a_stream_is_outside_the_run(spans):
    world = handoff()
    stream = hopguard.instrument(driver.team(world).graph, make_guard()).stream(ask(REQUEST))
    next(stream)
    assert tool(world.tools["delete_records"]).invoke({}) == "deleted"
    assert hopguard.current() is None
    stream.close()
    assert names(spans) == ["invoke_agent triage", "invoke_workflow support"]


@pytest.mark.parametrize("method", ["stream", "astream"])
def test_a_stream_that_is_never_read_opens_no_run(method, spans):
    graph = hopguard.instrument(driver.team(handoff()).graph, make_guard())
    getattr(graph, method)(ask(REQUEST))
    gc.collect()
    assert names(spans) == []


@pytest.mark.parametrize("kept", [False, True])
def test_an_abandoned_async_stream_ends_quietly(kept, spans, caplog):
    graph, streams = hopguard.instrument(driver.team(handoff()).graph, make_guard()), []

    async def main():
        streams.append(graph.astream(ask(REQUEST)))
        await anext(streams[0])
        if not kept:
            streams.clear()
            gc.collect()
            await asyncio.sleep(0.05)

    asyncio.run(main())
    assert (names(spans), caplog.text) == (["invoke_agent triage", "invoke_workflow support"], "")


def test_cancellation_passes_and_ends_every_span(spans):
    async def main():
        started = asyncio.Event()

        @tool
        async def wait() -> str:
            """Wait."""
            started.set()
            await asyncio.Event().wait()

        graph = build_agent(World(Agent("a", [Call("wait")])), "a", extra=[wait])
        run = asyncio.create_task(hopguard.instrument(graph, make_guard()).ainvoke(ask(REQUEST)))
        await started.wait()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run

    asyncio.run(main())
    assert names(spans) == ["execute_tool wait", "invoke_agent a", "invoke_workflow support"]


def test_a_task_that_outlives_its_run_shows_the_request_to_nobody():
    world, tasks = saying(a=[], b=[], later=[]), []

    async def main():
        done = asyncio.Event()

        async def worker():
            await done.wait()
            await Model(world=world, agent="later").ainvoke("Another user.")

        async def b(state):
            tasks.append(asyncio.create_task(worker()))
            return speaker(world, "b")(state)

        graph = builder_of({"a": speaker(world, "a"), "b": b}, ("a", "b")).compile()
        await hopguard.instrument(graph, make_guard()).ainvoke(ask(REQUEST))
        done.set()
        await tasks[0]

    asyncio.run(main())
    assert [seen.text for seen in world.seen_by("later")] == ["Another user."]


def test_a_request_opened_in_a_node_has_its_own_words_and_constraints():
    world, guard = handoff(Call("read_records"), forgetful=True), make_guard()
    inner = driver.team(world).graph

    def job(_):
        with guard.request("Another job.", constraints=[{"id": "R", "forbids": "read_*"}]):
            inner.invoke(ask("Another job."))

    serve(builder_of({"job": job}).compile(), guard=guard)
    told = world.seen_by("billing")[-1].text
    assert (world.ran, "Another job." in told, REQUEST in told) == ([], True, False)


def test_a_graph_run_by_a_decorated_agent_is_its_delegate():
    guard = make_guard()
    graph = hopguard.instrument(driver.team(handoff()).graph, guard)
    desk = guard.agent(lambda task: graph.invoke(ask("A paraphrase.")), name="desk")
    with guard.request(REQUEST) as request:
        desk(REQUEST)
    assert request.path == ("desk", "triage", "billing")


def test_a_guarded_agent_may_hand_off_in_an_unguarded_swarm(spans):
    world = handoff()
    triage = hopguard.instrument(build_agent(world, "triage"), make_guard())
    builder_of({"triage": triage, "billing": speaker(world, "billing")}).compile().invoke(ask("Hi"))
    assert world.seen_by("billing")
    assert [s.status.status_code for s in spans.get_finished_spans()] == [StatusCode.UNSET] * 2


def test_an_async_echo_runs_on_the_callers_loop():
    guard, threads = make_guard(), []

    async def echo(package):
        await asyncio.sleep(0)
        threads.append(threading.current_thread())
        return ["C1"]

    guard.declare("billing", echo=echo)
    serve(driver.team(handoff()).graph, "async", guard)
    assert threads == [threading.current_thread()]


def test_the_example_runs(tmp_path):
    example = pages.ROOT / "examples/frameworks/langgraph_ping_pong.py"
    printed = pages.run([sys.executable, example], tmp_path)
    assert "Stopped after 5 model calls" in printed
    assert "from 'triage' to 'billing'" in printed


def test_the_page_runs(tmp_path):
    pages.run_page("docs/frameworks/langgraph.md", tmp_path)
