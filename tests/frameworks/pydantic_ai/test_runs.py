"""Opening and closing a run, `instrument` itself, and the page and example."""

import asyncio
import inspect
import sys

import pytest
from pydantic_ai import Agent, FunctionToolset
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

import hopguard
from hopguard import ConfigurationError, instrument
from hopguard.adapters.pydantic_ai import ADAPTER
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.words import assert_briefed
from hopguard.testing.conformance.world import REQUEST, Call
from tests import pages
from tests.frameworks.pydantic_ai.driver import model
from tests.frameworks.pydantic_ai.helpers import agent, scripted, watching


def names(spans):
    return [span.name for span in spans.get_finished_spans()]


def test_cancelling_a_run_ends_every_span(spans):
    world, started = scripted(boss=[Call("wait")]), asyncio.Event()

    async def wait() -> None:
        started.set()
        await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(boss.run(REQUEST))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    boss = instrument(agent(world, "boss", tools=[wait]), make_guard())
    asyncio.run(main())
    assert names(spans) == ["execute_tool wait", "invoke_agent boss", "invoke_workflow support"]
    assert all(span.status.is_ok for span in spans.get_finished_spans())


# On the floor, closing a generator in these two blocks raises GeneratorExit, with no guard too.
@pytest.mark.parametrize(
    "method",
    [
        pytest.param("run_stream", marks=pytest.mark.newest),
        "run_stream_events",
        pytest.param("iter", marks=pytest.mark.newest),
    ],
)
def test_an_abandoned_stream_closes_its_request(method, spans):
    boss = instrument(agent(scripted(boss=[]), "boss"), make_guard())

    async def chunks():
        async with getattr(boss, method)(REQUEST) as stream:
            async for chunk in stream.stream_text() if method == "run_stream" else stream:
                yield chunk

    async def main():
        stream = chunks()
        await anext(stream)
        await stream.aclose()
        return hopguard.current()

    assert asyncio.run(main()) is None
    assert names(spans) == ["invoke_agent boss", "invoke_workflow support"]


@pytest.mark.parametrize("method", ["run_stream", "iter"])
def test_a_run_started_in_anothers_block_is_a_request_of_its_own(method):
    world, (guard, hops) = scripted(boss=[]), watching()
    boss = instrument(agent(world, "boss"), guard)

    async def main():
        async with getattr(boss, method)("I am user-1."):
            await boss.run("I am user-2.")

    asyncio.run(main())
    assert (hops, world.seen[-1].said_by("user")) == ([], "I am user-2.")


def test_its_own_spans_are_written_on_and_not_doubled(spans):
    world = scripted(boss=[Call("ask")], worker=[])
    worker = agent(world, "worker")

    async def ask() -> str:
        return (await worker.run("Go.")).output

    boss = agent(world, "boss", tools=[ask])
    boss.instrument = True  # and the worker's stays off
    instrument(boss, make_guard()).run_sync(REQUEST)
    steps = [span for span in spans.get_finished_spans() if not span.name.startswith("chat ")]
    by_id = {span.context.span_id: span.name for span in steps}
    assert [(span.name, span.parent and by_id[span.parent.span_id]) for span in steps] == [
        ("handoff boss -> worker", "invoke_agent boss"),
        ("invoke_agent worker", "execute_tool ask"),
        ("execute_tool ask", "invoke_agent boss"),
        ("invoke_agent boss", "invoke_workflow support"),
        ("invoke_workflow support", None),
    ]
    assert [span.attributes["hopguard.hop"] for span in steps[1:4]] == [1, 0, 0]


def test_a_fallback_model_gets_the_words():
    def down(messages, info):
        raise ModelAPIError("first", "down")

    world, guard = scripted(triage=[], billing=[]), make_guard()
    billing = Agent(FallbackModel(FunctionModel(down), model(world, "billing")), name="billing")
    triage, _ = instrument([agent(world, "triage"), billing], guard)
    with guard.request(REQUEST):
        billing.run_sync(triage.run_sync(REQUEST).output)
    assert_briefed(world, "billing", REQUEST)


def test_a_subclass_that_runs_twice_is_guarded_both_times():
    class Twice(Agent):
        async def run(self, *args, **kwargs):
            await super().run(*args, **kwargs)
            return await super().run(*args, **kwargs)

    world = scripted(boss=lambda seen: [] if seen.said_by("tool") else Call("delete_records"))
    caught = []
    boss = Twice(
        model(world, "boss"),
        name="boss",
        tools=[world.tools["delete_records"]],
        output_type=[str, None],
    )
    instrument(WrapperAgent(boss), make_guard(on_violation=caught.append))
    boss.run_sync(REQUEST)
    assert (world.ran, len({violation.trace_id for violation in caught})) == ([], 2)


def test_two_guards_on_one_agent_both_hold():
    world = scripted(
        boss=[Call("delete_records"), Call("read_records"), Call("refund", {"amount": 1})]
    )
    boss = agent(world, "boss", tools=list(world.tools.values()))
    other = make_guard(name="other", constraints=[{"id": "X", "forbids": "read_*"}])
    instrument(instrument(boss, make_guard()), other).run_sync(REQUEST)
    assert world.ran_names == ["refund"]


@pytest.mark.newest  # on the floor, `iter` names no agent, with no guard too
def test_agents_are_still_named_after_their_variables():
    world, (guard, hops) = scripted(boss=[Call("ask")], any=[]), watching()
    first, second, third = (Agent(model(world, "any")) for _ in range(3))

    async def ask() -> None:
        await first.run("Go.")
        async with second.iter("Go."):
            pass

    instrument(agent(world, "boss", tools=[ask]), guard).run_sync(REQUEST)
    third.run_sync("Go.")
    assert ([hop.receiver for hop in hops], third.name) == (["first", "second"], "third")
    assert inspect.iscoroutinefunction(third.run)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (Agent, "not a class Agent"),
        (FunctionToolset(), "not a FunctionToolset"),
        ([Agent(name="a"), "b"], "not a str"),
        (Agent(), "name="),
    ],
)
def test_a_wrong_object_is_refused(wrong, message):
    with pytest.raises(ConfigurationError, match=message):
        instrument(wrong, make_guard())


def test_a_version_without_a_hook_is_refused(monkeypatch):
    ADAPTER.uninstall()
    monkeypatch.delattr(AbstractCapability, "get_wrapper_model")
    with pytest.raises(ConfigurationError, match="get_wrapper_model"):
        instrument(Agent(name="a"), make_guard())


def test_a_default_guard_refuses_a_realtime_session():
    ADAPTER.install(make_guard())
    try:
        with pytest.raises(ConfigurationError, match="realtime"):
            Agent(name="a").realtime("openai:gpt-realtime")
    finally:
        ADAPTER.uninstall()


def test_a_realtime_session_is_refused():
    with pytest.raises(ConfigurationError, match="realtime"):
        instrument(Agent(name="a"), make_guard()).realtime("openai:gpt-realtime")


def test_a_realtime_session_is_only_warned_of_when_observing(caplog):
    assert instrument(Agent(name="a"), make_guard(mode="observe")).realtime("openai:gpt-realtime")
    assert "unguarded: hopguard can't guard a realtime session" in caplog.text


def test_the_example(tmp_path):
    example = pages.ROOT / "examples/frameworks/pydantic_ai_ping_pong.py"
    printed = pages.run([sys.executable, example], tmp_path)
    assert "Stopped after 5 model calls" in printed
    assert "'triage' to 'billing'" in printed


def test_the_page(tmp_path):
    assert "triage" in pages.run_page("docs/frameworks/pydantic_ai.md", tmp_path)


def test_a_workflow_keeps_the_consumer_of_its_stream_outside():
    guard = make_guard()
    boss = instrument(agent(scripted(boss=[]), "boss"), guard)

    @guard.workflow
    async def chunks(prompt):
        async with boss.run_stream(prompt) as stream:
            async for chunk in stream.stream_text():
                yield chunk

    async def main():
        return [(chunk, hopguard.current()) async for chunk in chunks(REQUEST)]

    assert asyncio.run(main()) == [("boss is done", None)]
