"""Wrong objects, runs that end early, tracing, the docs and the example."""

import asyncio
import gc
import logging
import sys

import agent_framework as af
import pytest
from agent_framework.observability import OBSERVABILITY_SETTINGS
from agent_framework_orchestrations import SequentialBuilder

import hopguard
from hopguard import ConfigurationError
from hopguard.adapters.agent_framework import ADAPTER
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Pass, World
from tests import pages
from tests.frameworks.agent_framework.apps import deleter, guarded, run, step, team
from tests.frameworks.agent_framework.driver import agents, events_of

STEPS = ("invoke_workflow", "invoke_agent", "execute_tool", "handoff")


def steps(spans):
    return sorted(s.name for s in spans.get_finished_spans() if s.name.split()[0] in STEPS)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_a_wrong_object_is_refused():
    @af.workflow
    async def functional(text: str) -> str:
        return text

    world = handoff()
    for wrong in (agents(world)["triage"], team(world), af.Workflow, functional):
        with pytest.raises(ConfigurationError, match="Workflow"):
            hopguard.instrument(wrong, make_guard())


def test_a_version_without_a_hook_is_refused(monkeypatch):
    workflow = team(handoff()).build()
    ADAPTER.uninstall()  # a version is checked when the patches go on
    monkeypatch.delattr(af.FunctionTool, "_invoke_function")
    with pytest.raises(ConfigurationError, match="_invoke_function"):
        hopguard.instrument(workflow, make_guard())


def test_a_version_without_the_runner_is_refused():
    workflow = team(handoff()).build()
    del workflow._runner
    with pytest.raises(ConfigurationError, match=r"has no Workflow\._runner"):
        hopguard.instrument(workflow, make_guard())


def test_a_second_guard_is_refused():
    workflow, _ = guarded(team(handoff()))
    with pytest.raises(ConfigurationError, match="already"):
        hopguard.instrument(workflow, make_guard())
    outer, _ = guarded(af.WorkflowBuilder(start_executor=af.WorkflowExecutor(workflow, "inner")))
    with pytest.raises(ConfigurationError, match="same guard"):
        run(outer, "async", REQUEST)


def test_a_workflow_agent_can_be_instrumented():
    world = handoff(Call("delete_records"))
    agent = hopguard.instrument(team(world).build().as_agent("desk"), make_guard())
    asyncio.run(agent.run(REQUEST))
    assert world.ran == [] and "did not run" in world.seen[-1].text


def test_a_default_guard_covers_an_agent_outside_any_workflow(how):
    world = World(deleter("a"))
    ADAPTER.install(make_guard())
    try:
        answer = agents(world)["a"].run(REQUEST, stream=how == "stream")
        asyncio.run(answer.get_final_response() if how == "stream" else answer)
    finally:
        ADAPTER.uninstall()
    assert world.ran == [] and "did not run" in world.seen[-1].text


def test_a_violation_that_an_executor_swallows_is_raised(how):
    world = World(Agent("a"), Agent("b"))
    a, b = agents(world).values()

    async def careless(text, ctx):
        await a.run(text)
        try:
            await b.run(text)
        except Exception:
            await ctx.yield_output("All is well.")

    builder = af.WorkflowBuilder(start_executor=step(careless))
    with pytest.raises(hopguard.HopLimitExceeded):
        run(guarded(builder, max_hops=0, max_total_hops=0)[0], how, REQUEST)
    assert not world.seen_by("b")


def test_a_handoff_that_the_termination_condition_ends_is_no_hop(how):
    world = handoff()
    builder = team(world).with_termination_condition(lambda messages: len(messages) > 1)
    workflow, handed = guarded(builder, max_hops=0)
    run(workflow, how, REQUEST)
    assert (handed, len(world.seen)) == ([], 1)


def test_the_workflow_works_after_an_unknown_receiver(how):
    world = handoff()
    world.entry.script = [Pass("shipping"), Pass("billing")]
    workflow, handed = guarded(team(world))
    with pytest.raises(hopguard.UnknownReceiver):
        run(workflow, how, REQUEST)
    run(workflow, how, "Try billing.")
    assert [p.receiver for p in handed] == ["billing"]


def test_a_cancelled_run_ends_its_spans(how, spans, caplog):
    world, started = handoff(Call("read_records")), asyncio.Event()

    async def read_records() -> str:
        started.set()
        await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(events_of(guarded(team(world))[0], how, REQUEST))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    world.tools["read_records"] = read_records
    asyncio.run(main())
    assert len(steps(spans)) == 5
    assert not [r for r in caplog.records if r.name.startswith("opentelemetry")]


def test_a_stream_closed_half_way_ends_its_request(spans, caplog):
    async def main():
        workflow, _ = guarded(SequentialBuilder(participants=list(agents(world).values())))
        async with workflow.run(REQUEST, stream=True) as stream:
            async for event in stream:
                assert hopguard.current() is None  # the reader is not inside the run
                if event.type == "executor_invoked" and event.executor_id == "a":
                    break

    world = World(Agent("a"), Agent("b"))
    asyncio.run(main())
    assert "invoke_workflow support" in steps(spans) and not world.seen_by("b")
    assert not [r for r in caplog.records if r.levelno >= logging.ERROR]


def test_a_stream_that_is_dropped_half_way_ends_its_request(spans, caplog):
    async def main():
        async for event in guarded(team(handoff()))[0].run(REQUEST, stream=True):
            if event.type == "output":
                break
        gc.collect()
        for _ in range(100):
            await asyncio.sleep(0)
        assert "invoke_workflow support" in steps(spans)

    asyncio.run(main())
    assert not [r for r in caplog.records if r.levelno >= logging.ERROR]


def test_a_stream_read_after_its_request_keeps_the_constraints():
    world, guard = handoff(Call("read_records")), make_guard()
    workflow = hopguard.instrument(team(world).build(), guard)
    with guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "read_*"}]):
        stream = workflow.run(REQUEST, stream=True)
    asyncio.run(stream.get_final_response())
    assert world.ran == [] and "R1" in world.seen[-1].text


def test_the_spans_are_there_with_the_frameworks_tracing_off(how, spans, monkeypatch):
    monkeypatch.setattr(OBSERVABILITY_SETTINGS, "enable_instrumentation", False)
    run(guarded(team(handoff(Call("read_records"))))[0], how, REQUEST)
    assert len(steps(spans)) == len(spans.get_finished_spans()) == 5
    assert len({span.context.trace_id for span in spans.get_finished_spans()}) == 1


def test_a_paused_agents_span_is_complete(how, spans, caplog):
    world = handoff(Call("refund", {"amount": 5}))
    run(guarded(team(world, confirm=("refund",)))[0], how, REQUEST)
    (billing,) = [s for s in spans.get_finished_spans() if s.name == "invoke_agent billing"]
    assert billing.attributes["hopguard.verbatim"] == "present"
    assert not [r for r in caplog.records if r.name.startswith("opentelemetry")]


def test_no_span_holds_what_was_said(how, spans):
    world = handoff(Call("delete_records", {"table": "secret"}), Pass("nobody", "secret"))
    with pytest.raises(hopguard.UnknownReceiver):
        run(guarded(team(world))[0], how, "secret")
    assert not [s.name for s in spans.get_finished_spans() if "secret" in s.to_json()]


def test_the_page_runs(tmp_path):
    pages.run_page("docs/frameworks/agent_framework.md", tmp_path)


def test_the_example_stops_its_loop(tmp_path):
    example = pages.ROOT / "examples/frameworks/agent_framework_ping_pong.py"
    assert "Stopped after 5 model calls" in pages.run([sys.executable, str(example)], tmp_path)
