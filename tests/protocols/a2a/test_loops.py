"""Two servers that ask each other for ever."""

import pytest
from a2a.types import TaskState

from hopguard import HopLimitExceeded, PingPongDetected
from tests.observability.servers import eventually
from tests.protocols.a2a.calling import BINDINGS, STYLES, WORDS, ask, connect
from tests.protocols.a2a.serving import log, runs
from tests.remote.team import make_guard

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("more", [{}, {"retries": 2}], ids=["once", "retrying"])
async def test_a_loop_stops_at_max_hops(pair, tag, style, binding, more):
    guard, before = make_guard(max_hops=3), [len(log(url, "violations")) for url in pair]
    async with connect(f"{pair[0]}/agent", guard, style, binding) as client:
        with pytest.raises(HopLimitExceeded) as caught, guard.request(WORDS) as request:
            await ask(client, "bounce", tag=tag, style=style, binding=binding, **more)
    assert caught.value.path == ("billing", "shipping", "billing", "shipping", "billing")
    assert (runs(pair, tag), request.hops) == (4, 3)
    after = [log(url, "violations")[n:] for url, n in zip(pair, before, strict=True)]
    assert after == [["hop_limit"], []]  # counted once, where it happened


@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_loop_that_nobody_waits_for_stops_too(pair, tag, binding):
    before = len(log(pair[0], "violations"))
    async with connect(f"{pair[0]}/short", binding=binding) as outsider:
        await ask(outsider, "bounce", tag=tag, style="forgotten", binding=binding)
    assert eventually(lambda: log(pair[0], "violations")[before:]) == ["hop_limit"]
    assert runs(pair, tag) == 4


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("style", ["blocking", "streamed"])
async def test_a_loop_through_tasks_that_pause_stops(pair, tag, style, binding):
    guard = make_guard(max_hops=3)
    async with connect(f"{pair[0]}/agent", guard, style, binding) as client:
        with pytest.raises(HopLimitExceeded), guard.request(WORDS):
            await ask(client, "bounce", tag=tag, style=style, binding=binding, pausing=True)
    assert runs(pair, tag) == 4


@pytest.mark.parametrize("style", STYLES)
async def test_an_outside_caller_gets_a_failed_task(pair, tag, style):
    async with connect(f"{pair[0]}/short", style=style) as outsider:
        answer = await ask(outsider, "bounce", tag=tag, style=style, binding="JSONRPC")
    assert answer.state == TaskState.TASK_STATE_FAILED
    assert "max_hops=3" in answer.text
    assert runs(pair, tag) == 4


@pytest.mark.parametrize("style", STYLES)
async def test_an_outside_caller_gets_the_fallback_message(pair, tag, style):
    async with connect(f"{pair[0]}/kind", style=style) as outsider:
        answer = await ask(outsider, "bounce", tag=tag, style=style, binding="JSONRPC")
    assert (answer.state, answer.text) == (TaskState.TASK_STATE_COMPLETED, "Please call us.")


async def test_a_guarded_caller_gets_the_error_and_not_the_far_fallback_message(pair):
    guard = make_guard()
    async with connect(f"{pair[0]}/kind", guard) as client:
        with pytest.raises(HopLimitExceeded), guard.request(WORDS):
            await ask(client, "bounce", style="blocking", binding="JSONRPC", tag="kind")


async def test_proxies_that_only_pass_a_call_on_still_count(pair, tag):
    guard = make_guard(max_hops=3)
    async with connect(f"{pair[0]}/agent", guard) as client:
        with pytest.raises(HopLimitExceeded), guard.request(WORDS):
            await ask(client, "bounce", tag=tag, style="blocking", binding="JSONRPC", proxy=True)
    assert runs(pair, tag) == 8


@pytest.mark.parametrize("style", STYLES)
async def test_saying_the_same_thing_again_is_a_repeat(billing, tag, style):
    guard = make_guard(max_repeats=2)
    async with connect(f"{billing}/agent", guard, style) as client:

        @guard.agent
        async def triage(task):
            for text in ("order 1", "order 2", "order 3", "again", "again", "again"):
                await ask(client, text=text, tag=tag)

        with pytest.raises(PingPongDetected), guard.request(WORDS):
            await triage(WORDS)
    assert runs([billing], tag) == 5


async def test_a_task_that_asks_for_input_for_ever_stops_at_the_total(billing, tag):
    guard = make_guard(max_hops=1, max_total_hops=5)
    async with connect(f"{billing}/agent", guard) as client:

        @guard.agent
        async def triage(task):
            answer = await ask(client, "pause", tag=tag)
            for _ in range(20):
                await ask(client, "pause", task=answer.task, tag=tag)

        with pytest.raises(HopLimitExceeded, match="max_total_hops"), guard.request(WORDS):
            await triage(WORDS)
    assert runs([billing], tag) == 5
