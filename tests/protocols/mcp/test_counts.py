"""A call counts once, whether the server alone sees it or its caller's gate does too."""

import asyncio
import json

import pytest
from agents import Agent, RunConfig, Runner, function_tool
from agents.mcp import MCPServerStreamableHttp
from mcp.types import ElicitResult

import hopguard
from hopguard import Budget, BudgetExceeded, PingPongDetected, ToolLoopDetected
from tests.frameworks.openai_agents.scripted import ScriptedModel, assistant_message, function_call
from tests.protocols.mcp.serving import WORDS, connect, make_guard, news_of, say, triage_of

pytestmark = pytest.mark.anyio
WAYS = ["direct", "same name", "prefixed", "another name", "framework"]
OFFLINE = RunConfig(tracing_disabled=True)


def scripted(calls, **options):
    turns = ([function_call(name, json.dumps(arguments))] for name, arguments in calls)
    model = ScriptedModel.of(*turns, [assistant_message("Done.")])
    return Agent(name="triage", model=model, **options)


async def run_framework(guard, agent):
    """Return what the model was told of each call."""
    done = await hopguard.instrument(Runner, guard).run(agent, WORDS, run_config=OFFLINE)
    return [str(item.output) for item in done.new_items if item.type == "tool_call_output_item"]


async def make_calls(way, guard, client, tool, each):
    """In one request, have an agent call ``tool`` with ``each`` set of arguments."""
    name = {"prefixed": f"billing_{tool}", "another name": "helper"}.get(way, tool)

    async def forward(**arguments):
        return await say(client, tool, **arguments)

    if way == "framework":
        wrapper = function_tool(lambda: None, name_override=name, strict_mode=False)
        wrapper.params_json_schema = {"type": "object"}
        wrapper.on_invoke_tool = lambda _, text: forward(**json.loads(text))
        return await run_framework(guard, scripted([(name, a) for a in each], tools=[wrapper]))
    call = forward if way == "direct" else guard.tool(name=name)(forward)

    async def work():
        return [await call(**arguments) for arguments in each]

    with guard.request(WORDS):
        return await triage_of(guard)(work)


@pytest.mark.parametrize(
    ("way", "tool", "field"),
    [
        *((way, "refund", "amount") for way in WAYS),
        ("direct", "lookup", "order"),  # the server has decorated it too
        ("framework", "lookup", "order"),
    ],
)
async def test_a_budget_allows_exactly_its_calls(url, way, tool, field):
    guard = make_guard(budget=Budget(tool_calls=3))
    async with news_of(url) as news, connect(url, guard) as client:
        await make_calls(way, guard, client, tool, [{field: n} for n in range(3)])
        with pytest.raises(BudgetExceeded):
            await make_calls(way, guard, client, tool, [{field: n} for n in range(4)])
    assert news["ran"] == [tool] * 6


@pytest.mark.parametrize("way", ["direct", "prefixed", "framework"])
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("refund", {"amount": 1}), ("ask", {"task": "tell"}), ("ask_in_thread", {"task": "tell"})],
)
async def test_a_loop_limit_allows_exactly_its_repeats(url, way, tool, arguments):
    guard = make_guard(max_tool_repeats=3)
    async with connect(url, guard) as client:
        await make_calls(way, guard, client, tool, [arguments] * 3)
        with pytest.raises(ToolLoopDetected):
            await make_calls(way, guard, client, tool, [arguments] * 4)


async def test_a_frameworks_tool_that_only_asks_an_agent_is_no_progress(url):
    guard = make_guard(max_repeats=2)
    async with connect(url, guard) as client:
        with pytest.raises(PingPongDetected):
            await make_calls("framework", guard, client, "ask", [{"task": "tell"}] * 3)


async def test_a_frameworks_own_mcp_client(url, telemetry):
    guard = make_guard(budget=Budget(tool_calls=3), tracer_provider=telemetry.tracers)
    calls = [("ask_in_thread", {"task": "tell"}), ("erase", {}), ("close_account", {})]
    async with MCPServerStreamableHttp({"url": url}, client_session_timeout_seconds=60) as server:
        hopguard.instrument(server.session, guard)
        told = await run_framework(guard, scripted(calls, mcp_servers=[server]))
    assert WORDS in told[0] and "Ask the archive." in told[1] and "Closed." in told[2]
    assert telemetry.span("invoke_workflow shop").attributes["hopguard.tool_calls"] == 3


async def test_only_a_tools_first_call_stands_for_it(url):
    guard = make_guard(budget=Budget(tool_calls=3))

    @guard.tool
    async def refund_all(count):
        for amount in range(count):
            await say(client, "refund", amount=amount)

    async with news_of(url) as news, connect(url, guard) as client:
        with pytest.raises(BudgetExceeded), guard.request(WORDS):
            await refund_all(9)
    assert news["ran"] == ["refund"] * 3


async def test_the_call_of_an_agent_under_a_tool_is_its_own(url):
    guard = make_guard(budget=Budget(tool_calls=1))

    @guard.tool
    async def delegate():
        return await triage_of(guard)(lambda: say(client, "refund"))

    async with connect(url, guard) as client:
        with pytest.raises(BudgetExceeded), guard.request(WORDS):
            await delegate()


async def test_calls_side_by_side_add_up(url, telemetry):
    guard = make_guard(tracer_provider=telemetry.tracers)

    @guard.tool
    def refund(amount):  # a plain function, which would take the guard's short way
        return say(client, "refund", amount=amount)

    async with connect(url, guard) as client, guard.request(WORDS):
        await asyncio.gather(refund(1), refund(2), say(client, "refund"), say(client, "refund"))
    assert telemetry.span("invoke_workflow shop").attributes["hopguard.tool_calls"] == 4


async def test_a_corrected_loop_is_an_error_result(pair):
    guard = make_guard(max_tool_repeats=1, corrections=1)
    async with connect(pair["sdk"], guard) as client:
        told = await make_calls("framework", guard, client, "refund", [{}] * 2)
    assert "Do something else" in told[1]


@pytest.mark.parametrize("way", ["direct", "prefixed", "framework"])
async def test_a_call_has_not_started_before_itself(url, way):
    guard = make_guard()
    async with connect(url, guard) as client:
        first, second = await make_calls(way, guard, client, "close_account", [{}] * 2)
    assert first == "Closed." and "constraint S4" in second


@pytest.mark.parametrize("way", ["prefixed", "framework"])
async def test_the_callers_approval_holds_on_the_server(url, way):
    asked = []
    rule = {"id": "C1", "forbids": "*refund", "unless_approved": True}
    guard = make_guard(constraints=[rule], approver=lambda question: not asked.append(question))
    async with connect(url, guard) as client:
        assert await make_calls(way, guard, client, "refund", [{"amount": 9}]) == ["Refunded 9."]
    assert len(asked) == 1


@pytest.mark.parametrize(("tool", "arguments"), [("refund", {"amount": 99}), ("erase", {})])
async def test_an_approval_holds_for_no_other_call(url, tool, arguments):
    rule = {"id": "C1", "forbids": "*", "unless_approved": True}
    guard = make_guard(constraints=[rule], approver=lambda _: True)

    @guard.tool
    async def refund(amount):
        return await client.call_tool(tool, arguments)

    @guard.tool
    async def preview(amount):
        return await say(client, "refund", amount=amount)

    async with news_of(url) as news, connect(url, guard) as client, guard.request(WORDS):
        assert (await refund(1)).is_error
        assert "without approval" in await preview(1)
    assert news["ran"] == []


async def test_an_agent_may_list_a_tool_by_its_prefixed_name(url):
    guard = make_guard()
    guard.declare("triage", tools=["billing_refund", "helper"])
    async with connect(url, guard) as client:
        assert await make_calls("prefixed", guard, client, "refund", [{}]) == ["Refunded 5."]
        (told,) = await make_calls("another name", guard, client, "refund", [{}])
    assert "may not call the tool 'refund'" in told


async def test_an_observed_violation_is_recorded_once(url):
    seen = []
    rule = {"id": "C1", "forbids": "refund", "mode": "observe"}
    guard = make_guard(constraints=[rule], on_violation=seen.append)
    async with news_of(url) as news, connect(url, guard) as client:
        await make_calls("same name", guard, client, "refund", [{}])
    assert len(seen) == 1 and news == {"ran": ["refund"], "violations": []}


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_tool_that_failed_on_the_server_has_not_run(url, wrapped):
    guard = make_guard(
        constraints=[{"id": "C1", "forbids": "refund", "when": "!('verify' in ran)"}]
    )

    async def verify(works):
        return await say(client, "verify", works=works)

    check = guard.tool(verify) if wrapped else verify
    async with connect(url, guard) as client, guard.request(WORDS):
        await check(False)
        assert "constraint C1" in await say(client, "refund")
        await check(True)
        assert await say(client, "refund") == "Refunded 5."


@pytest.mark.parametrize("way", ["direct", "same name", "another name"])
async def test_the_rounds_of_a_call_that_asks_for_input_are_one_call(url, way):
    once = {"id": "C1", "forbids": "confirm", "when": "'confirm' in started"}
    guard = make_guard(budget=Budget(tool_calls=1), max_tool_repeats=1, constraints=[once])

    async def accept(*_):
        return ElicitResult(action="accept", content={})

    async with connect(url, guard, elicitation_callback=accept) as client:
        assert await make_calls(way, guard, client, "confirm", [{}]) == ["Confirmed."]
        with pytest.raises(BudgetExceeded):
            await make_calls(way, guard, client, "confirm", [{}] * 2)
