"""What a trace says of a crew that pauses its Flow, gets past a failure, or is left."""

import asyncio
import gc
import queue
import threading

import pytest
from crewai.flow import Flow, HumanFeedbackPending, start
from crewai.flow.persistence import SQLiteFlowPersistence

from hopguard.testing.conformance.outcomes import errors, outcomes
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, serve, varied
from hopguard.testing.conformance.world import REQUEST, Say
from tests.frameworks.crewai.driver import driver


def down(seen):
    raise OSError("overloaded")


@pytest.mark.parametrize("style", driver.styles)
def test_a_callback_that_pauses_the_flow_is_no_error(style, spans, tmp_path):
    app = driver.instrument(driver.team(handoff()), make_guard())
    app.crew.tasks[0].callback = lambda output: driver.ask_a_person()

    class Support(Flow):
        @start()
        def serve(self):
            return driver.run(app, REQUEST, style)

    flow = Support(persistence=SQLiteFlowPersistence(str(tmp_path / "flows.db")))
    assert isinstance(flow.kickoff(), HumanFeedbackPending)
    assert (outcomes(spans), errors(spans)) == (["paused"], [])


@pytest.mark.parametrize("style", driver.styles)
def test_a_coworkers_error_is_on_its_own_span(style, spans):
    world = handoff()
    world.agents["billing"].script = down
    assert serve(driver, world, make_guard(), style) == "triage is done"
    assert "overloaded" in world.seen[-1].said_by("tool")
    assert outcomes(spans) == ["finished"]
    assert "invoke_agent billing" in errors(spans)


@pytest.mark.parametrize("style", [*driver.styles, "thread", "async-stream", "thread-stream"])
def test_a_later_tasks_error_is_on_the_workflow_span(style, spans):
    world = handoff()
    world.entry.script, world.agents["billing"].script = [], down
    app = driver.instrument(driver.pipeline(world), make_guard())
    with pytest.raises(OSError, match="overloaded"):
        driver.run(app, REQUEST, style)
    assert outcomes(spans) == ["failed"]


@pytest.mark.parametrize("style", driver.styles)
def test_an_answer_that_max_iter_forces_is_traced_as_finished(style, spans):
    world = bouncing(driver, varied())
    loop = world.entry.script
    world.entry.script = lambda seen: Say("I give up") if "MUST give" in seen.text else loop(seen)
    app = driver.instrument(driver.limited(world), make_guard(max_total_hops=100))
    assert driver.run(app, REQUEST, style) == "I give up"
    assert outcomes(spans) == ["finished"]


def test_a_dropped_stream_is_traced_as_cancelled(spans):
    crew = driver.instrument(driver.team(handoff()), make_guard()).crew
    crew.stream, threads = True, queue.Queue()
    crew.tasks[0].callback = lambda output: threads.put(threading.current_thread())
    next(iter(crew.kickoff({"request": REQUEST})))
    threads.get(timeout=30).join()  # the crew runs on, and holds its stream until it ends
    gc.collect()
    assert outcomes(spans) == ["cancelled"]


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
@pytest.mark.parametrize("method", ["akickoff", "kickoff_async"])
def test_an_async_stream_that_is_left_is_traced_as_cancelled(method, closes, spans):
    crew = driver.instrument(driver.team(handoff()), make_guard()).crew
    crew.stream = True

    async def read_one():
        stream = await getattr(crew, method)({"request": REQUEST})
        await anext(aiter(stream))
        if closes:
            await stream.aclose()

    asyncio.run(read_one())
    assert outcomes(spans) == ["cancelled"]
