"""The ways that a run can start and end."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import hopguard
from hopguard import HopLimitExceeded
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard
from hopguard.testing.conformance.world import (
    REQUEST,
    Agent,
    Call,
    Delegate,
    Say,
    World,
)
from tests.frameworks.praisonai.driver import LiteLLMDriver, driver


def names(spans):
    return sorted(span.name for span in spans.get_finished_spans())


def test_an_outcome_does_not_hide_a_violation():
    app = hopguard.instrument(driver.team(bouncing(driver)), make_guard(max_hops=1))
    with pytest.raises(HopLimitExceeded):
        app.run(REQUEST, return_outcome=True)


def test_a_stream_yields_no_error_text_in_place_of_a_violation():
    litellm, chunks = LiteLLMDriver(), []
    app = hopguard.instrument(litellm.team(bouncing(litellm)), make_guard(max_hops=1))
    with pytest.raises(HopLimitExceeded):
        chunks.extend(app.iter_stream(REQUEST))
    assert not any(chunks)


def test_on_a_terminal_the_open_request_reaches_the_frameworks_thread(monkeypatch):
    world, guard, threads = handoff(Call("read_records")), make_guard(max_hops=1), []
    guard.declare(
        "billing", echo=lambda _: threads.append(threading.current_thread()) or ["C1", "R"]
    )
    app = hopguard.instrument(driver.team(world), guard)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with guard.request(REQUEST, constraints=[{"id": "R", "forbids": "read_*"}]) as request:
        assert app.start(REQUEST, stream=False) == "triage is done"
    assert (world.ran, request.path) == ([], ("triage", "billing"))
    assert threads and threading.current_thread() not in threads
    with pytest.raises(HopLimitExceeded):
        hopguard.instrument(driver.team(bouncing(driver)), guard).start(REQUEST, stream=False)


def test_an_abandoned_stream_ends_its_request_and_leaks_nothing(spans):
    app = hopguard.instrument(driver.team(World(Agent("triage"))), make_guard())
    stream = app.start(REQUEST, stream=True)
    assert next(stream) == "triage is done"
    assert (hopguard.current(), names(spans)) == (None, [])
    stream.close()
    assert names(spans) == ["invoke_agent triage", "invoke_workflow support"]


def test_an_abandoned_stream_closes_the_models_response(monkeypatch):
    responses, start = [], openai.Stream.__init__

    def noting(stream, **options):
        start(stream, **options)
        responses.append(stream.response)

    monkeypatch.setattr(openai.Stream, "__init__", noting)
    app = hopguard.instrument(driver.team(World(Agent("triage"))), make_guard())
    stream = app.start(REQUEST, stream=True)
    next(stream)
    assert [response.is_closed for response in responses] == [False]
    stream.close()
    assert responses[0].is_closed


def test_a_stream_read_in_another_thread_is_guarded():
    world = handoff(Call("delete_records"))
    stream = hopguard.instrument(driver.team(world), make_guard()).iter_stream(REQUEST)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit("".join, stream).result() == "triage is done"
    assert world.seen_by("billing") and not world.ran


def test_cancelling_ends_the_request(spans):
    world = World(Agent("triage", [Call("read_records")], tools=("read_records",)))

    async def main():
        waiting = asyncio.Event()

        async def read_records() -> str:
            """Never finish."""
            waiting.set()
            await asyncio.Event().wait()

        world.tools["read_records"] = read_records
        app = hopguard.instrument(driver.team(world), make_guard())
        task = asyncio.create_task(app.achat(REQUEST))
        await waiting.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert [name.split()[0] for name in names(spans)] == [
        "execute_tool",
        "invoke_agent",
        "invoke_workflow",
    ]


def test_a_receiver_left_running_after_its_request_is_still_gated():
    working, over, finished = threading.Event(), threading.Event(), threading.Event()

    def billing(seen):
        working.set()
        over.wait(30)
        return (
            Say("done") if seen.said_by("tool") and not finished.set() else Call("delete_records")
        )

    world = handoff()
    world.agents["billing"].script = billing
    app = hopguard.instrument(driver.team(world), make_guard())

    async def main():
        task = asyncio.create_task(app.achat(REQUEST))
        await asyncio.to_thread(working.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        over.set()

    asyncio.run(main())
    assert finished.wait(30) and not world.ran


@pytest.mark.parametrize("style", ["sync", "async"])
def test_fifty_users_with_agents_of_their_own_share_a_guard_and_nothing_else(style):
    handed, worlds = [], [handoff(forgetful=True) for _ in range(50)]
    guard = make_guard(max_hops=1, max_total_hops=1, on_handoff=handed.append)
    apps = [hopguard.instrument(driver.team(world), guard) for world in worlds]
    texts = [f"Refund user-{n:02}." for n in range(50)]

    async def everyone():
        await asyncio.gather(*(app.achat(text) for app, text in zip(apps, texts, strict=True)))

    if style == "async":
        asyncio.run(everyone())
    else:
        with ThreadPoolExecutor(50) as pool:
            list(pool.map(lambda app, text: app.chat(text), apps, texts))
    assert sorted((p.request, p.earlier) for p in handed) == [(text, ()) for text in texts]
    for world, text in zip(worlds, texts, strict=True):
        (seen,) = world.seen_by("billing")
        assert text in seen.text and seen.text.count("user-") == 1


@pytest.mark.newest(reason="Before 1.7.17 the loop ends early in spite of `completion_promise`.")
def test_an_autonomous_run_is_one_request(spans):
    boss = Agent("boss", [Delegate("w1"), Say("Half way."), Delegate("w1", "More.")])
    boss.delegates_to = ("w1",)
    app = driver.build(World(boss, Agent("w1")), autonomy=True)[0]
    hopguard.instrument(app, make_guard(max_hops=1, max_total_hops=1))
    with pytest.raises(HopLimitExceeded):
        app.run_autonomous(REQUEST, max_iterations=3, completion_promise="FINISHED")
    assert names(spans).count("invoke_workflow support") == 1


def test_planning_is_part_of_the_one_request(spans):
    plan = '{"name": "p", "steps": [{"description": "One."}, {"description": "Two."}]}'
    world = World(Agent("triage", [Say(plan), Call("delete_records")], tools=("delete_records",)))
    (app,) = LiteLLMDriver().build(world, planning=True)
    caught = []
    hopguard.instrument(app, make_guard(max_hops=1, on_violation=caught.append))
    assert "is done" in app.start(REQUEST)
    assert (world.ran, [violation.rule for violation in caught]) == ([], ["tool_blocked"])
    assert names(spans).count("invoke_workflow support") == 1
