"""What counts as a call, and as one that has succeeded."""

import pytest
from fastmcp import FastMCP
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    ExternalToolset,
    ModelRetry,
    RunContext,
    ToolDefinition,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from hopguard import Budget, BudgetExceeded, instrument
from hopguard.testing.conformance.loops import READ, REFUND, RIGHT, VERIFY_FIRST, WRONG
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, TOKENS, Call
from tests.frameworks.pydantic_ai.driver import approve, run_once
from tests.frameworks.pydantic_ai.helpers import agent, scripted

MAY_PAUSE = [str, DeferredToolRequests]


def verifying(world, tools=(), **options):
    clerk = agent(world, "clerk", tools=[world.tools["refund"], *tools], **options)
    return instrument(clerk, make_guard(constraints=[VERIFY_FIRST]))


@pytest.mark.parametrize("error", [ModelRetry, ToolFailed])
def test_an_error_that_becomes_text_is_no_success(error):
    def verify_identity(code: str) -> str:
        raise error("Wrong code.")

    world = scripted(clerk=[WRONG, REFUND])
    assert verifying(world, [verify_identity]).run_sync(REQUEST).output == "clerk is done"
    assert world.ran == []


@pytest.mark.parametrize("behavior", ["retry", "failed"])
def test_an_mcp_error_is_no_success(behavior):
    world = scripted(clerk=[WRONG, REFUND, RIGHT, REFUND])
    server = FastMCP("identity", tools=[world.tools["verify_identity"]])
    verifying(world, toolsets=[MCPToolset(server, tool_error_behavior=behavior)]).run_sync(REQUEST)
    assert world.ran_names == ["verify_identity", "verify_identity", "refund"]


@pytest.mark.parametrize("how", ["sync", "stream", "handler"])
@pytest.mark.parametrize("result", ["verified", ModelRetry("No."), ToolFailed("No.")])
def test_an_external_call_succeeds_when_its_result_says_so(how, result):
    def results_for(requests):
        return requests.build_results(calls={requests.calls[0].tool_call_id: result})

    world = scripted(clerk=[RIGHT, REFUND])
    handler = HandleDeferredToolCalls(lambda ctx, requests: results_for(requests))
    clerk = verifying(
        world,
        toolsets=[ExternalToolset([ToolDefinition(name="verify_identity")])],
        output_type=MAY_PAUSE,
        capabilities=[handler] if how == "handler" else [],
    )
    output, history = run_once(clerk, REQUEST, "sync" if how == "handler" else how)
    if how != "handler":
        resume = {"message_history": history, "deferred_tool_results": results_for(output)}
        output, _ = run_once(clerk, None, how, **resume)
    assert (output, world.ran_names) == ("clerk is done", ["refund"] * (result == "verified"))


@pytest.mark.parametrize("asker", ["tool", "validator"])
def test_a_call_that_asks_for_approval_counts_once(asker):
    def ask(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "paid"

    world = scripted(clerk=[Call("ask"), READ])
    clerk = agent(world, "clerk", tools=[world.tools["read_records"]], output_type=MAY_PAUSE)
    clerk.tool(args_validator=ask if asker == "validator" else None)(ask)
    instrument(clerk, make_guard(max_tool_repeats=1, budget=Budget(tool_calls=1)))
    with pytest.raises(BudgetExceeded):
        run_once(clerk, None, "sync", **approve(*run_once(clerk, REQUEST, "sync")))
    assert (world.seen[-1].said_by("tool"), world.ran) == ("paid", [])


def test_an_output_function_counts_once_however_many_chunks_it_gets():
    async def chunks(messages, info):
        yield {0: DeltaToolCall("final_result", '{"text": "a')}
        for chunk in ("b", "c", 'd"}'):
            yield {0: DeltaToolCall(json_args=chunk)}

    def shout(text: str) -> str:
        return text.upper()

    clerk = Agent(FunctionModel(stream_function=chunks), name="clerk", output_type=shout)
    instrument(clerk, make_guard(max_tool_repeats=1, budget=Budget(tool_calls=1)))
    with clerk.run_stream_sync(REQUEST) as stream:
        read = list(stream.stream_output(debounce_by=None))
    assert (read[0], read[-1]) == ("A", "ABCD")


@pytest.mark.parametrize("style", ["sync", "stream", "events"])
def test_usage_that_a_delegate_shares_is_counted_once(style, spans):
    world = scripted(boss=[Call("ask")], worker=[])
    worker = agent(world, "worker")

    async def ask(ctx: RunContext) -> str:
        return (await worker.run("Go.", usage=ctx.usage)).output

    run_once(instrument(agent(world, "boss", tools=[ask]), make_guard()), REQUEST, style)
    whole = spans.get_finished_spans()[-1].attributes
    assert (whole["hopguard.model_calls"], whole["hopguard.tokens"]) == (3, 3 * TOKENS)
