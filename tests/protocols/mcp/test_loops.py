"""Loops between servers, clients that are shared, and stdio."""

import asyncio
import json

import pytest
from mcp import MCPError

import hopguard
from hopguard import EnvelopeRejected, HopLimitExceeded, PingPongDetected
from tests.protocols.mcp.serving import (
    WORDS,
    connect,
    make_guard,
    news_of,
    over_stdio,
    read_log,
    say,
    text_of,
    triage_of,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("mode", "tool", "task"),
    [
        ("auto", "ask", "bounce"),
        ("legacy", "ask", "bounce"),
        ("auto", "ask", "retry"),
        ("auto", "ask_carelessly", "bounce"),
    ],
)
async def test_a_loop_stops_at_max_hops_and_the_client_lives(pair, url, mode, tool, task):
    guard = make_guard()
    triage = triage_of(guard)
    async with news_of(*pair.values()) as news, connect(url, guard, mode=mode) as client:
        with pytest.raises(HopLimitExceeded) as caught, guard.request(WORDS):
            await triage(lambda: say(client, tool, task=task))
        with guard.request(WORDS):
            assert await say(client, "verify", works=True) == "Verified."
    assert len(caught.value.path) == 5 and caught.value.path[0] == "triage"
    assert len(news["ran"]) == 3 and news["violations"] == ["hop_limit"]


async def test_an_outside_caller_of_a_loop_gets_an_error_result(pair):
    async with news_of(*pair.values()) as news, connect(pair["sdk"]) as client:
        result = await client.call_tool("ask", {"task": "bounce"})
    assert result.is_error and "max_hops=20" in text_of(result)
    assert len(news["ran"]) == 21 and news["violations"] == ["hop_limit"]


async def test_a_violation_leaves_the_client_in_no_exception_group(url):
    guard = make_guard(max_hops=1)
    with pytest.raises(HopLimitExceeded):
        async with connect(url, guard) as client, guard.request(WORDS):
            await say(client, "ask", task="bounce")


async def test_a_stopped_run_ends_with_the_callers_last_answer(url):
    guard = make_guard(max_hops=1, fallback_message="Please call us.")

    @guard.agent
    async def triage(task):
        return await say(client, "ask", task="bounce")

    async with connect(url, guard) as client:
        assert await guard.arun("triage", WORDS) == "Please call us."


async def test_asking_the_same_again_and_again_is_a_ping_pong(url):
    guard = make_guard(max_repeats=2)

    async def ask(*tasks):
        for task in tasks:
            await say(client, "ask", task=task)

    triage = triage_of(guard)
    async with connect(url, guard) as client:
        with guard.request(WORDS):
            await triage(lambda: ask("one", "two", "three", "four"))
        with pytest.raises(PingPongDetected), guard.request(WORDS):
            await triage(lambda: ask("one", "one", "one"))


async def test_hops_come_back_with_a_protocol_error(url):
    guard = make_guard()
    async with connect(url, guard) as client, guard.request(WORDS) as request:
        with pytest.raises(MCPError, match="No such capability") as caught:
            await triage_of(guard)(lambda: say(client, "break_down"))
        assert request.hops == 1 and not caught.value.data


async def serve_many_users(client, guard):
    """Every third user's request loops, while the others are in flight on the same client."""
    triage = triage_of(guard)

    async def serve(number):
        task = "bounce" if number % 3 == 0 else "tell"
        try:
            async with guard.request(f"I am user {number}.", constraints=[{"id": f"U{number}"}]):
                seen = json.loads(await triage(lambda: say(client, "ask", task=task)))
        except HopLimitExceeded:
            return "stopped"
        assert seen["prompt"].count("I am user") == 1 and f"user {number}." in seen["prompt"]
        return seen["rules"]

    expected = ["stopped" if n % 3 == 0 else [f"U{n}"] for n in range(12)]
    assert await asyncio.gather(*map(serve, range(12))) == expected


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_shared_client_never_mixes_requests(url, mode):
    guard = make_guard(max_hops=1)
    client = connect(url, guard, mode=mode)
    with guard.request("I connected.", constraints=[{"id": "FIRST", "forbids": "ask"}]):
        await client.__aenter__()
        await say(client, "verify", works=True)
    try:
        await serve_many_users(client, guard)
        assert json.loads(await say(client, "ask", task="tell"))["rules"] == []
    finally:
        await client.__aexit__(None, None, None)


async def test_over_stdio(pair, kind):
    guard = make_guard(max_hops=2)
    other = pair["fastmcp" if kind == "sdk" else "sdk"]
    server = over_stdio(kind, peer=other, door={"require_envelope": True})
    async with connect(server, guard) as client:
        await serve_many_users(client, guard)
        before = await read_log(client)
        with guard.request(WORDS, constraints=[{"id": "C1", "forbids": "refund"}]):
            assert "constraint C1" in await say(client, "refund")
        assert "require_envelope=True" in await say(client, "refund")
        bad = await client.call_tool("refund", {}, meta={"hopguard-envelope": "hg1.AAAA"})
        assert bad.is_error and "altered" in text_of(bad)
        with guard.request(WORDS * 20_000):  # too long for a header, and there is no store
            assert await say(client, "ask_in_thread", task="tell") == WORDS * 20_000
        after = await read_log(client)
    assert after["ran"] == before["ran"]
    assert after["violations"] == ["tool_blocked", *[EnvelopeRejected.rule] * 2]


async def test_only_an_instrumented_client_sends_an_envelope(url):
    guard = make_guard()
    async with connect(url, guard) as ours, connect(url) as plain, guard.request(WORDS):
        assert await say(ours, "ask_in_thread", task="a task") == WORDS
        assert await say(plain, "ask_in_thread", task="a task") == ""


async def test_a_client_can_be_instrumented_once_it_is_connected(url):
    guard = make_guard()
    async with connect(url) as client, guard.request(WORDS):
        assert hopguard.instrument(client, guard) is client
        assert await say(client, "ask_in_thread", task="a task") == WORDS
