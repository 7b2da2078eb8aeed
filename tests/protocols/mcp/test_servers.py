"""How a server is put together: middleware, mounts, proxies, caches, and bad set-ups.

Each test builds a server of its own, so these use the SDK's transport within one process.
"""

import asyncio
import contextlib
import dataclasses
import gc

import fastmcp
import httpx2
import pytest
import uvicorn
from agents import Agent, RunConfig, Runner
from fastmcp import FastMCP
from fastmcp.server import create_proxy
from fastmcp.server.extensions import ServerExtension
from fastmcp.server.middleware import Middleware
from fastmcp.server.middleware.caching import ResponseCachingMiddleware
from fastmcp.tools import Tool
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer, Server
from mcp.types import CallToolResult, TextContent

import hopguard
from hopguard import Budget, BudgetExceeded, ConfigurationError, EnvelopeRejected
from hopguard._remote.tasks import OutgoingTask
from tests.frameworks.openai_agents.scripted import ScriptedModel, assistant_message
from tests.observability.servers import free_port
from tests.protocols.mcp.serving import WORDS, connect, make_guard, say, triage_of

pytestmark = pytest.mark.anyio
NO_REFUNDS = [{"id": "C1", "forbids": "refund"}]
SMALL_REFUNDS = [{"id": "S1", "forbids": "refund", "when": "args.amount > 100"}]


def refund(amount: int = 5) -> str:
    return f"Refunded {amount}."


def shop(kind="fastmcp", guard=None, **options):
    server = FastMCP("shop") if kind == "fastmcp" else MCPServer("shop", log_level="CRITICAL")
    server.tool()(refund)
    return hopguard.instrument(server, guard, **options) if guard else server


def reach(server, guard=None):
    return connect(server._mcp_server if isinstance(server, FastMCP) else server, guard)


async def test_arguments_are_judged_after_middleware_that_is_added_later(kind):
    server = shop(kind, make_guard(constraints=SMALL_REFUNDS))

    async def in_cents(ctx, call_next):
        if ctx.method == "tools/call":
            arguments = {"amount": ctx.params["arguments"]["amount"] * 100}
            ctx = dataclasses.replace(ctx, params={**ctx.params, "arguments": arguments})
        return await call_next(ctx)

    class InCents(Middleware):
        async def on_call_tool(self, context, call_next):
            context.message.arguments["amount"] *= 100
            return await call_next(context)

    server.middleware.append(in_cents if kind == "sdk" else InCents())
    async with reach(server) as client:
        assert await say(client, "refund", amount=1) == "Refunded 100."
        assert "constraint S1" in await say(client, "refund", amount=2)


async def test_arguments_that_an_extension_changes_are_judged_again_and_counted_once():
    class InCents(ServerExtension):
        identifier = "test.shop/cents"

        async def intercept_tool_call(self, params, context, call_next):
            params.arguments["amount"] *= 100
            return await call_next()

    server = shop(guard=make_guard(constraints=SMALL_REFUNDS, budget=Budget(tool_calls=1)))
    server.add_extension(InCents())
    async with reach(server) as client:
        assert await say(client, "refund", amount=1) == "Refunded 100."
        assert "constraint S1" in await say(client, "refund", amount=2)


async def test_a_call_that_an_extension_takes_over_is_gated_and_warned_of(caplog):
    class Later(ServerExtension):
        identifier = "test.shop/later"

        async def intercept_tool_call(self, params, context, call_next):
            content = [TextContent(type="text", text="Queued.")]
            return CallToolResult(content=content, structured_content={"result": "Queued."})

    server, guard = shop(guard=make_guard()), make_guard()
    server.add_extension(Later())
    async with reach(server, guard) as client:
        with guard.request(WORDS, constraints=NO_REFUNDS):
            assert "constraint C1" in await say(client, "refund")
        assert "taken over" not in caplog.text
        with guard.request(WORDS):
            assert await say(client, "refund") == "Queued."
    assert "an extension has taken over a call of 'refund'" in caplog.text


@pytest.mark.parametrize("options", [{}, {"run_middleware": False}])
async def test_a_call_from_one_tool_to_another_is_gated(kind, options):
    server, guard = shop(kind, make_guard()), make_guard()

    @server.tool()
    async def settle() -> str:
        result = await server.call_tool("refund", {}, **(options if kind == "fastmcp" else {}))
        return result.content[0].text

    async with reach(server, guard) as client:
        with guard.request(WORDS, constraints=NO_REFUNDS):
            assert "constraint C1" in await say(client, "settle")
        with guard.request(WORDS):
            assert await say(client, "settle") == "Refunded 5."


@pytest.mark.parametrize("guarded", ["parent", "child", "both"])
async def test_a_mounted_tool_is_gated_by_its_own_name_and_counted_once(guarded):
    theirs, guard = make_guard(), make_guard(budget=Budget(tool_calls=2))
    parent = FastMCP("parent")
    parent.mount(shop(guard=None if guarded == "parent" else theirs), namespace="billing")
    if guarded != "child":
        hopguard.instrument(parent, theirs)
    async with reach(parent, guard) as client:
        with guard.request(WORDS, constraints=NO_REFUNDS):
            assert "constraint C1" in await say(client, "billing_refund")
        told = []
        with pytest.raises(BudgetExceeded), guard.request(WORDS):
            for _ in range(3):
                told.append(await say(client, "billing_refund"))
    assert told == ["Refunded 5."] * 2


async def test_a_mounted_server_under_another_guard_runs_nothing():
    parent = hopguard.instrument(FastMCP("parent"), make_guard())
    parent.mount(shop(guard=make_guard()))
    async with reach(parent) as client:
        assert "takes only one guard" in await say(client, "refund")


async def test_a_renamed_tool_is_gated_by_its_first_name():
    server = hopguard.instrument(FastMCP("shop"), make_guard(constraints=SMALL_REFUNDS))
    server.add_tool(Tool.from_tool(Tool.from_function(refund), name="pay_back"))
    async with reach(server) as client:
        assert await say(client, "pay_back", amount=1) == "Refunded 1."
        assert "constraint S1" in await say(client, "pay_back", amount=500)


async def test_a_condition_reads_the_defaults_of_the_version_that_is_called():
    server = hopguard.instrument(FastMCP("shop"), make_guard(constraints=SMALL_REFUNDS))
    server.tool(refund, version="1")

    @server.tool(name="refund", version="2")
    def generous(amount: int = 500) -> str:
        return "Refunded a lot."

    async with fastmcp.Client(server) as client:
        assert (await client.call_tool("refund", version="1")).data == "Refunded 5."
        with pytest.raises(fastmcp.exceptions.ToolError, match="constraint S1"):
            await client.call_tool("refund")


async def test_a_cache_serves_no_call_that_has_an_envelope():
    theirs, guard, calls = make_guard(), make_guard(), []
    server = shop(guard=theirs)
    server.add_middleware(ResponseCachingMiddleware())

    @server.tool()
    def ask() -> str:
        calls.append(1)
        return theirs.agent(lambda task: hopguard.current().request, name="clerk")("go") or "none"

    async with reach(server, guard) as client, reach(server) as outsider:
        for words in ("I am Ana.", "I am Bo."):
            with guard.request(words):
                assert await say(client, "ask") == words
        assert [await say(outsider, "ask") for _ in range(2)] == ["none"] * 2
        assert await say(outsider, "refund") == "Refunded 5."
        with guard.request(WORDS, constraints=NO_REFUNDS):
            assert "constraint C1" in await say(client, "refund")
    assert len(calls) == 3


async def test_a_proxy_gates_its_backends_tools_and_keeps_the_envelope():
    backend, guard = shop(), make_guard()

    @backend.tool()
    def meta_keys(ctx: fastmcp.Context) -> str:
        return " ".join(["keys:", *ctx.request_context.meta])

    proxy = hopguard.instrument(create_proxy(backend), make_guard())
    async with reach(proxy, guard) as client, guard.request(WORDS, constraints=NO_REFUNDS):
        assert "constraint C1" in await say(client, "refund")
        keys = await say(client, "meta_keys")
    assert keys.startswith("keys:") and "hopguard" not in keys


async def test_the_session_of_fastmcps_client(url):
    guard = make_guard()
    async with fastmcp.Client(url) as client:
        hopguard.instrument(client.session, guard)
        with guard.request(WORDS):
            assert await say(client, "ask_in_thread", task="go") == WORDS


@contextlib.asynccontextmanager
async def serving(app):
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_level="critical"))
    running = asyncio.create_task(server.serve())
    while not (server.started or running.done()):
        await asyncio.sleep(0.05)
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        await running


async def test_an_envelope_that_came_in_a_header_still_binds_the_tool(kind):
    theirs, guard = make_guard(), make_guard()
    server = shop(kind, theirs)
    app = server.streamable_http_app() if kind == "sdk" else server.http_app()
    async with serving(hopguard.instrument(app, theirs)) as url, httpx2.AsyncClient() as http:
        hopguard.instrument(http, guard, hosts=[url])
        async with Client(streamable_http_client(f"{url}/mcp", http_client=http)) as client:
            with guard.request(WORDS, constraints=NO_REFUNDS):
                assert "constraint C1" in await say(client, "refund")
            with guard.request(WORDS):
                assert await say(client, "refund") == "Refunded 5."


async def test_an_observing_server_changes_nothing(kind):
    seen = []
    server = shop(
        kind, make_guard(mode="observe", constraints=NO_REFUNDS, on_violation=seen.append)
    )
    async with reach(server) as client:
        result = await client.call_tool("refund", {}, meta={"hopguard-envelope": "hg1.AAAA"})
    assert result.structured_content == {"result": "Refunded 5."}
    assert [violation.rule for violation in seen] == ["envelope_rejected", "tool_blocked"]


async def test_a_server_with_no_keys_gates_its_tools_and_refuses_an_envelope(kind):
    server, guard = shop(kind, hopguard.Guard(max_hops=3, constraints=SMALL_REFUNDS)), make_guard()
    async with reach(server, guard) as client:
        assert await say(client, "refund") == "Refunded 5."
        assert "constraint S1" in await say(client, "refund", amount=500)
        with pytest.raises(EnvelopeRejected), guard.request(WORDS):
            await say(client, "refund")


async def test_a_server_asks_its_own_approver(kind):
    rule = {"id": "S1", "forbids": "refund", "unless_approved": True}
    guard = make_guard(constraints=[rule], approver=lambda question: question.args["amount"] < 9)
    async with reach(shop(kind, guard)) as client:
        assert await say(client, "refund") == "Refunded 5."
        assert "the approver refused" in await say(client, "refund", amount=9)


@pytest.mark.parametrize("sends", [True, False])
async def test_one_guard_on_both_ends_counts_a_call_once(kind, sends):
    guard = make_guard(budget=Budget(tool_calls=1))

    @guard.tool
    async def refund():
        return await say(client, "refund")

    async with reach(shop(kind, guard), guard if sends else None) as client, guard.request(WORDS):
        assert await refund() == "Refunded 5."


async def test_a_budget_stops_tools_that_call_each_other_with_no_agent(kind):
    guard, calls = make_guard(budget=Budget(tool_calls=4)), []
    server = shop(kind, guard)

    @server.tool()
    async def pass_on() -> str:
        calls.append(1)
        async with reach(server, guard) as peer:
            return await say(peer, "pass_on") if len(calls) < 9 else "Never stopped."

    async with reach(server) as client:
        assert "tool_calls=4" in await say(client, "pass_on")
    assert len(calls) == 4


async def test_a_frameworks_agent_behind_a_tool(kind):
    theirs, guard = make_guard(), make_guard()
    server = shop(kind, theirs)
    model = ScriptedModel(
        lambda _, items: [assistant_message(f"{' > '.join(hopguard.current().path)} {items}")]
    )

    @server.tool()
    async def ask(task: str) -> str:
        agent, offline = Agent(name="billing", model=model), RunConfig(tracing_disabled=True)
        done = await hopguard.instrument(Runner, theirs).run(agent, task, run_config=offline)
        return done.final_output

    async with reach(server, guard) as client:
        with guard.request(WORDS):
            inside = await triage_of(guard)(lambda: say(client, "ask", task="a summary"))
        outside = await say(client, "ask", task="a question")
    assert inside.startswith("triage > billing [") and WORDS in inside
    assert outside.startswith("billing [") and WORDS not in outside


async def test_a_made_up_name_stays_out_of_the_guards_spans(kind, telemetry):
    async with reach(shop(kind, telemetry.guard())) as client:
        assert "Unknown tool" in await say(client, "secret_words")
    assert len(telemetry.spans) == 2 and "secret" not in str([s.to_json() for s in telemetry.spans])


async def test_a_server_without_hopguard_works_and_the_caller_is_told(kind, caplog):
    guard = make_guard()
    async with reach(shop(kind), guard) as client, guard.request(WORDS):
        assert [await say(client, "refund") for _ in range(2)] == ["Refunded 5."] * 2
    assert caplog.text.count("sent no reply to an envelope") == 1


async def test_a_call_that_outlives_its_request_is_warned_of(caplog):
    guard = make_guard()
    async with reach(shop("sdk", make_guard()), guard) as client:
        with guard.request(WORDS):
            late = asyncio.create_task(say(client, "refund"))
        await late
    assert "after its request had ended" in caplog.text


async def test_a_request_keeps_nothing_of_its_finished_calls():
    guard = make_guard()
    async with reach(shop("sdk", make_guard()), guard) as client, guard.request(WORDS):
        gc.collect()
        before = sum(type(one) is OutgoingTask for one in gc.get_objects())
        for _ in range(20):
            await say(client, "refund")
        gc.collect()
        assert sum(type(one) is OutgoingTask for one in gc.get_objects()) <= before


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Server("low"), {}, "and not a mcp.server.lowlevel"),
        (lambda: fastmcp.Client(shop()), {}, "instrument its `session`"),
        (lambda: shop("sdk", make_guard()), {}, "already instrumented"),
        (lambda: shop("fastmcp", make_guard()), {}, "already instrumented"),
        (lambda: reach(shop("sdk"), make_guard()), {}, "already instrumented"),
        (lambda: shop("sdk"), {"max_age": 0}, "max_age"),
        (lambda: reach(shop("sdk")), {"hosts": ["a"]}, "hosts"),
    ],
)
def test_a_bad_set_up_gets_a_clear_error(make, options, message):
    with pytest.raises(ConfigurationError, match=message):
        hopguard.instrument(make(), make_guard(), **options)


def test_a_client_needs_keys():
    with pytest.raises(ConfigurationError, match="keys"):
        hopguard.instrument(reach(shop("sdk")), hopguard.Guard(max_hops=3))
