"""A server gates its own tools, by its own rules and by its caller's."""

import json

import pytest

from tests.protocols.mcp.serving import (
    NAMES,
    WORDS,
    connect,
    make_guard,
    news_of,
    say,
    text_of,
    triage_of,
)

pytestmark = pytest.mark.anyio
NO_REFUNDS = {"id": "C1", "forbids": "refund", "description": "Ana said so."}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_callers_constraint_blocks_only_in_its_own_request(url, mode):
    guard = make_guard()
    async with news_of(url) as news, connect(url, guard, mode=mode) as client:
        with guard.request(WORDS, constraints=[NO_REFUNDS]):
            blocked = await client.call_tool("refund", {})
            assert await say(client, "lookup", order=7) == "Found."
        with guard.request(WORDS):
            allowed = await client.call_tool("refund", {})
    assert blocked.is_error and "constraint C1" in text_of(blocked)
    assert "Ana said so. The tool did not run." in text_of(blocked)
    assert not allowed.is_error and allowed.structured_content == {"result": "Refunded 5."}
    assert "hopguard" not in str(allowed.meta) + str(blocked.meta)
    assert news == {"ran": ["lookup", "refund"], "violations": ["tool_blocked"]}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_outside_caller_meets_the_servers_rules_and_sees_only_a_summary(url, mode):
    async with news_of(url) as news, connect(url, mode=mode) as client:
        blocked = await client.call_tool("erase", {})
        assert await say(client, "lookup", order=7) == "Found."
    assert blocked.is_error and "constraint S1, set by ops" in text_of(blocked)
    assert "archive" not in text_of(blocked) and "hopguard" not in str(blocked.meta)
    assert news == {"ran": ["lookup"], "violations": ["tool_blocked"]}


async def test_a_condition_reads_arguments_as_the_tool_gets_them(url, kind):
    async with connect(url) as client:
        assert "constraint S2" in await say(client, "refund", amount="500")
        assert await say(client, "refund", amount="50") == "Refunded 50."
        assert await say(client, "refund") == "Refunded 5."
        assert "constraint S3" in await say(client, "notify", groups='["all"]')
        assert await say(client, "notify", groups=["small"]) == "Sent."
        if kind == "sdk":  # FastMCP takes no JSON in a string
            assert await say(client, "notify", groups='["small"]') == "Sent."


async def test_the_far_agent_gets_the_users_words_and_its_tools_are_gated(url, kind):
    guard = make_guard()
    triage = triage_of(guard)
    async with news_of(url) as news, connect(url, guard) as client:
        with guard.request(WORDS, constraints=[{"id": "C2", "forbids": "wire_*"}]) as request:
            seen = json.loads(await triage(lambda: say(client, "ask", task="tell")))
            blocked = await triage(lambda: client.call_tool("ask", {"task": "wire"}))
            assert request.hops == 2
        with guard.request(WORDS):
            assert await triage(lambda: say(client, "ask", task="wire")) == "Wired."
    assert WORDS in seen["prompt"] and seen["path"] == ["triage", NAMES[kind]]
    assert blocked.is_error and "'wire_money': constraint C2" in text_of(blocked)
    assert news["ran"].count("wire_money") == 1


async def test_the_calling_agents_list_of_tools_holds(url):
    guard = make_guard()
    triage = triage_of(guard, tools=["lookup"])
    async with connect(url, guard) as client, guard.request(WORDS):
        assert await triage(lambda: say(client, "lookup", order=7)) == "Found."
        assert "its tools are lookup" in await triage(lambda: say(client, "refund"))


async def test_an_outside_call_can_run_agents_and_a_run_keeps_its_own_words(url):
    async with connect(url) as client:
        assert json.loads(await say(client, "ask", task="tell"))["prompt"] == "tell"
        assert await say(client, "run_for", text=WORDS) == WORDS


async def test_a_run_on_the_server_joins_the_callers_request(url):
    guard = make_guard()
    async with connect(url, guard) as client, guard.request(WORDS):
        assert await say(client, "run_for", text="a summary") == WORDS


async def test_an_observed_constraint_blocks_nothing(url):
    guard = make_guard(constraints=[{**NO_REFUNDS, "mode": "observe"}])
    async with news_of(url) as news, connect(url, guard) as client, guard.request(WORDS):
        assert await say(client, "refund") == "Refunded 5."
    assert news["violations"] == ["tool_blocked"]


async def test_a_tool_never_sees_the_envelope(url):
    guard = make_guard()
    async with connect(url, guard) as client, guard.request(WORDS):
        keys = text_of(await client.call_tool("meta_keys", {}, meta={"mine": 1}))
    assert "mine" in keys and "hopguard" not in keys


async def test_an_unknown_tool_gets_the_servers_own_answer(url):
    guard = make_guard()
    async with connect(url, guard) as client, guard.request(WORDS):
        assert "Unknown tool" in await say(client, "made_up")
