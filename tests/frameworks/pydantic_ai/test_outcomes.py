"""How a run is traced and resumed, in the ways that only Pydantic AI has of ending one."""

import asyncio

import pytest
from pydantic_ai import CallDeferred, DeferredToolRequests, RunContext, Tool
from pydantic_ai.exceptions import RunCancelled, RunTimedOut
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from hopguard import Violation, instrument
from hopguard.testing.conformance.outcomes import ProviderDown, errors, outcomes
from hopguard.testing.conformance.processes import LOST, RULES, shared
from hopguard.testing.conformance.teams import make_guard, warnings_of
from hopguard.testing.conformance.world import REQUEST, Call
from tests.frameworks.pydantic_ai.driver import approve, driver, run_once
from tests.frameworks.pydantic_ai.helpers import agent, scripted

STREAMS = ["run_stream", "run_stream_events", "iter"]


async def read(boss, method, *, to_the_end):
    async with getattr(boss, method)(REQUEST) as stream:
        async for _ in stream.stream_text(delta=True) if method == "run_stream" else stream:
            if not to_the_end:
                break


@pytest.mark.parametrize("method", STREAMS)
@pytest.mark.parametrize(("to_the_end", "outcome"), [(True, "finished"), (False, "cancelled")])
def test_a_stream_is_finished_only_if_it_is_read_to_its_end(method, to_the_end, outcome, spans):
    boss = instrument(agent(scripted(boss=[]), "boss"), make_guard())
    asyncio.run(read(boss, method, to_the_end=to_the_end))
    assert (outcomes(spans), errors(spans)) == ([outcome], [])


@pytest.mark.parametrize(("to_the_end", "outcome"), [(True, "finished"), (False, "cancelled")])
def test_so_is_a_sync_stream(to_the_end, outcome, spans):
    boss = instrument(agent(scripted(boss=[]), "boss"), make_guard())
    with boss.run_stream_sync(REQUEST) as stream:
        if to_the_end:
            list(stream.stream_text())
    assert (outcomes(spans), errors(spans)) == ([outcome], [])


@pytest.mark.parametrize("method", ["run_stream", "iter"])
def test_a_tool_that_leaves_its_delegates_stream_does_not_cancel_the_request(method, spans):
    world = scripted(boss=[Call("peek")], clerk=[])

    async def peek() -> None:
        await read(agent(world, "clerk"), method, to_the_end=False)

    instrument(agent(world, "boss", tools=[peek]), make_guard()).run_sync(REQUEST)
    assert outcomes(spans) == ["finished"]


def test_a_delegates_error_that_its_tool_catches_does_not_fail_the_request(spans):
    def down(seen):
        raise ProviderDown

    world = scripted(boss=[Call("ask")], clerk=down)

    async def ask() -> None:
        with pytest.raises(ProviderDown):
            await agent(world, "clerk").run("Look it up.")

    instrument(agent(world, "boss", tools=[ask]), make_guard()).run_sync(REQUEST)
    assert (outcomes(spans), errors(spans)) == (["finished"], ["invoke_agent clerk"])


def test_leaving_a_stopped_run_still_raises_its_violation():
    world = scripted(boss=[Call("read_records")] * 5)
    guard = make_guard(max_tool_repeats=1)
    boss = instrument(agent(world, "boss", tools=[world.tools["read_records"]]), guard)

    async def main():
        with guard.request(REQUEST):
            async with boss.iter(REQUEST) as run:
                async for node in run:
                    if len(world.seen) == 2 and boss.is_model_request_node(node):
                        break
            pytest.fail("The run's block raised nothing.")

    with pytest.raises(Violation):
        asyncio.run(main())


@pytest.mark.parametrize("style", driver.styles)
def test_a_run_that_the_app_cancels_is_no_error(style, spans):
    async def stop(ctx: RunContext) -> None:
        ctx.cancel()

    boss = instrument(agent(scripted(boss=[Call("stop")]), "boss", tools=[stop]), make_guard())
    with pytest.raises(RunCancelled):
        run_once(boss, REQUEST, style)
    assert (outcomes(spans), errors(spans)) == (["cancelled"], [])


def test_a_run_that_times_out_has_failed(spans):
    async def wait() -> None:
        await asyncio.Event().wait()

    boss = instrument(agent(scripted(boss=[Call("wait")]), "boss", tools=[wait]), make_guard())
    with pytest.raises(RunTimedOut):
        boss.run_sync(REQUEST, timeout=0.01)
    assert outcomes(spans) == ["failed"]


@pytest.mark.parametrize("style", driver.styles)
def test_a_decorated_tool_that_defers_its_call_is_no_error(style, spans):
    world, guard = scripted(boss=[Call("later")]), make_guard()

    @guard.tool
    def later() -> None:
        raise CallDeferred

    boss = agent(world, "boss", tools=[later], output_type=[str, DeferredToolRequests])
    run_once(instrument(boss, guard), REQUEST, style)
    assert (outcomes(spans), errors(spans)) == (["paused"], [])


@pytest.mark.parametrize("style", driver.styles)
@pytest.mark.parametrize(("conversation", "found"), [("c1", True), ("c2", False)])
def test_a_history_from_a_browser_resumes_its_own_request(style, conversation, found, caplog):
    world, options = scripted(boss=[Call("refund", {"amount": 5}), Call("read_records")]), shared()

    def build(guard):
        tools = [Tool(world.tools["refund"], requires_approval=True), world.tools["read_records"]]
        boss = agent(world, "boss", tools=tools, output_type=[str, DeferredToolRequests])
        return instrument(boss, guard)

    guard = make_guard(**options)
    with guard.request(REQUEST, constraints=RULES):
        requests, history = run_once(build(guard), REQUEST, style, conversation_id="c1")
    sent_back = VercelAIAdapter.load_messages(VercelAIAdapter.dump_messages(history))
    resumed = build(make_guard(**options))
    run_once(resumed, None, style, conversation_id=conversation, **approve(requests, sent_back))
    assert world.ran_names == (["refund"] if found else ["refund", "read_records"])
    assert len(warnings_of(caplog, LOST)) == (0 if found else 1)
