"""Errors that CrewAI would swallow, cancelled runs, and streams that are read late or never."""

import asyncio
import threading
import time

import pytest
from crewai.events.event_context import get_current_parent_id

import hopguard
from hopguard import PingPongDetected
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, serve
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Say, World
from tests.frameworks.crewai.driver import driver


def workflows(spans):
    return [s for s in spans.get_finished_spans() if s.name == "invoke_workflow support"]


@pytest.mark.parametrize("style", ["sync", "thread", "async-stream", "thread-stream"])
def test_a_stopped_crew_runs_no_callback_and_raises_our_error(style):
    world, finished = bouncing(driver), []
    app = driver.instrument(driver.team(world), make_guard(max_repeats=2))
    app.crew.tasks[0].callback = finished.append
    app.crew.agents[0].max_execution_time = 60  # moves the agent to a thread, and wraps errors
    with pytest.raises(PingPongDetected):
        driver.run(app, REQUEST, style)
    assert (finished, len(world.seen)) == ([], 5)


def test_a_stop_leaves_none_of_crewais_events_open():
    """They would pile up in a worker's thread, until CrewAI refused every kickoff."""
    world, before = bouncing(driver), get_current_parent_id()
    with pytest.raises(PingPongDetected):
        serve(driver, world, make_guard(max_repeats=2), "sync")
    assert get_current_parent_id() == before


def test_the_forced_final_answer_gets_the_words_and_is_not_asked_for_after_a_stop():
    world = handoff(Call("read_records"))
    app = driver.instrument(driver.team(world), make_guard())
    app.crew.agents[1].max_iter = 1
    driver.run(app, REQUEST, "sync")
    forced = world.seen_by("billing")[-1]
    assert "MUST give" in forced.text and forced.text.count(REQUEST) == 1

    world = bouncing(driver)
    app = driver.instrument(driver.team(world), make_guard(max_repeats=2))
    app.crew.agents[0].max_iter = 3
    with pytest.raises(PingPongDetected):
        driver.run(app, REQUEST, "sync")
    assert len(world.seen) == 5


@pytest.mark.parametrize("style", ["sync", "stream"])
def test_a_veto_reaches_the_caller(style):
    def veto(package):
        raise LookupError("closed today")

    world = handoff()
    with pytest.raises(LookupError, match="closed today"):
        serve(driver, world, make_guard(before_handoff=veto), style)
    assert len(world.seen) == 1


def test_crewais_retry_of_a_failed_model_call_is_no_hop():
    failures = [OSError("overloaded")] * 2

    def flaky(seen):
        if failures:
            raise failures.pop()
        return Say("billing is done")

    world, guard = handoff(), make_guard(max_hops=1, max_total_hops=1, max_repeats=1)
    world.agents["billing"].script = flaky
    serve(driver, world, guard, "sync")
    assert "billing is done" in world.seen[-1].said_by("tool")
    assert [seen.text.count(REQUEST) for seen in world.seen_by("billing")] == [1, 1, 1]


def test_a_models_own_failure_reaches_the_caller(spans):
    def down(seen):
        raise OSError("overloaded")

    with pytest.raises(OSError, match="overloaded"):
        serve(driver, World(Agent("triage", down)), make_guard(), "sync")
    assert [span.status.is_ok for span in workflows(spans)] == [False]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_cancelled_crew_whose_thread_runs_on_stays_gated(mode, spans):
    waiting, cancelled = threading.Event(), threading.Event()

    def slow(seen):
        waiting.set()
        cancelled.wait(30)
        return Say("done") if seen.said_by("tool") else Call("delete_records")

    world = World(Agent("first", slow, ("delete_records",)), Agent("second"))
    crew = hopguard.instrument(driver.pipeline(world).crew, make_guard(mode=mode))

    async def give_up():
        running = asyncio.ensure_future(crew.kickoff_async({"request": REQUEST}))
        await asyncio.to_thread(waiting.wait, 30)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert len(workflows(spans)) == 1
        cancelled.set()

    asyncio.run(give_up())  # waits for the thread
    carried_on = mode == "observe"
    assert (bool(world.ran), bool(world.seen_by("second"))) == (carried_on, carried_on)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_streams_run_opens_at_the_first_read(is_async, spans):
    crew = hopguard.instrument(driver.team(handoff()).crew, make_guard())
    crew.stream = True

    async def read():
        stream = await crew.akickoff({"request": REQUEST})
        started = time.time_ns()
        async for _ in stream:
            pass
        return started

    if is_async:
        started = asyncio.run(read())
    else:
        stream = crew.kickoff({"request": REQUEST})
        started = time.time_ns()
        list(stream)
    (workflow,) = workflows(spans)
    assert workflow.start_time >= started


def test_a_stream_read_after_its_request_was_left_is_still_in_it():
    world, guard = handoff(Call("read_records")), make_guard()
    crew = hopguard.instrument(driver.team(world).crew, guard)
    crew.stream = True
    with guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "read_*"}]) as request:
        stream = crew.kickoff({"request": "Help."})
    between = [hopguard.current() for _ in stream]
    assert between and not any(between)
    assert (world.ran, request.path) == ([], ("triage", "billing"))
    assert REQUEST in world.seen_by("billing")[0].text


@pytest.mark.parametrize("chunks", [0, 1])
def test_an_abandoned_stream_ends_its_request(chunks, spans):
    guard = make_guard()
    crew = hopguard.instrument(driver.team(handoff()).crew, guard)
    crew.stream = True
    with guard.request(REQUEST):
        stream = crew.kickoff({"request": REQUEST})
    if chunks:
        next(iter(stream))
    else:
        assert not workflows(spans)
    stream.close()
    assert len(workflows(spans)) == 1


def test_an_abandoned_async_stream_ends_its_request(spans):
    crew = hopguard.instrument(driver.team(handoff()).crew, make_guard())
    crew.stream = True

    async def read_one():
        async with await crew.akickoff({"request": REQUEST}) as stream:
            await anext(aiter(stream))
        assert len(workflows(spans)) == 1

    asyncio.run(read_one())
