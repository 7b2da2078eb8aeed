"""Corrections and last answers, where they meet Pydantic AI's outputs, retries and streams."""

import asyncio
import json

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    ApprovalRequired,
    DeferredToolRequests,
    ModelRetry,
    TextOutput,
    Tool,
    ToolOutput,
    UsageLimitExceeded,
    UsageLimits,
    capture_run_messages,
)
from pydantic_ai.capabilities import Hooks
from pydantic_ai.messages import FinalResultEvent, ToolCallPart, ToolReturnPart
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from hopguard import Budget, HopLimitExceeded, ToolLoopDetected, instrument
from hopguard.testing.conformance.endings import SORRY
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Call, Say
from tests.frameworks.pydantic_ai.driver import arun, driver, run_once, text_in
from tests.frameworks.pydantic_ai.helpers import agent, scripted, told

READ = Call("read_records")
HAND_OFF = Call("final_result", {"task": "Yours."})
each_style = pytest.mark.parametrize("style", driver.styles)


class Receipt(BaseModel):
    amount: int


def length(text: str) -> int:
    return len(text)


def looping(world=None, guard=None, tools=(), **options):
    world = world or scripted(clerk=lambda seen: READ)
    clerk = agent(world, "clerk", tools=[world.tools["read_records"], *tools], **options)
    return instrument(clerk, guard or make_guard(max_tool_repeats=1, fallback_message=SORRY))


def handing_off(world, guard, function="hand_off_to_billing"):
    billing = agent(world, "billing")

    async def hand_off(task: str) -> str:
        return (await billing.run(task)).output

    hand_off.__name__ = function
    return instrument([agent(world, "triage", output_type=[str, hand_off]), billing], guard)[0]


def assert_paired(history):
    parts = [part for message in history for part in message.parts]
    calls, results = (
        sorted(part.tool_call_id for part in parts if isinstance(part, kind))
        for kind in (ToolCallPart, ToolReturnPart)
    )
    assert calls and calls == results


@pytest.mark.parametrize("output", [Receipt, ToolOutput(str), TextOutput(length)])
@pytest.mark.parametrize("for_one_run", [False, True])
def test_typed_output_gets_the_violation(output, for_one_run):
    clerk = looping(output_type=str if for_one_run else output)
    with pytest.raises(ToolLoopDetected) as caught:
        clerk.run_sync(REQUEST, output_type=output if for_one_run else None)
    assert caught.value.outcome == "stopped"


@pytest.mark.parametrize("output", [[Receipt, str], Receipt | str, str | None])
def test_an_output_that_may_be_text_gets_the_answer(output):
    assert looping(output_type=output).run_sync(REQUEST).output == SORRY


@each_style
def test_the_answer_meets_no_validator_and_no_model_hook(style):
    world, hooked = scripted(clerk=lambda seen: READ), []

    def on_model(ctx, request_context):
        hooked.append("model")
        return request_context

    clerk = looping(world, capabilities=[Hooks(before_model_request=on_model)])

    @clerk.output_validator
    def never(text: str) -> str:
        raise ModelRetry("Say more.")

    assert run_once(clerk, REQUEST, style)[0] == SORRY
    assert len(hooked) == len(world.seen) == 2


@each_style
def test_the_answer_is_given_when_the_request_limit_leaves_no_turn(style):
    limits = UsageLimits(request_limit=2)
    assert run_once(looping(), REQUEST, style, usage_limits=limits)[0] == SORRY
    assert limits.request_limit == 2


def test_the_frameworks_own_limit_is_raised_if_it_comes_first():
    with pytest.raises(UsageLimitExceeded):
        looping().run_sync(REQUEST, usage_limits=UsageLimits(request_limit=1))


@pytest.mark.parametrize("limit", [{"max_tool_repeats": 1}, {"budget": Budget(model_calls=1)}])
@pytest.mark.parametrize("reader", ["deltas", "text", "output"])
def test_each_reader_of_a_stream_gets_the_answer(reader, limit):
    clerk = looping(guard=make_guard(fallback_message=SORRY, **limit))
    with clerk.run_stream_sync(REQUEST) as stream:
        deltas = reader == "deltas"
        read = [
            *(stream.stream_output() if reader == "output" else stream.stream_text(delta=deltas))
        ]
    assert read == [SORRY] if deltas else set(read) == {SORRY}
    assert stream.all_messages()[-1].text == SORRY


def test_a_stop_beside_text_that_a_stream_has_given_out_is_raised():
    world = scripted(clerk=[READ, [Say("Let me look again."), READ]])
    with pytest.raises(ToolLoopDetected) as caught:
        run_once(looping(world), REQUEST, "stream")
    assert (caught.value.outcome, len(world.ran)) == ("stopped", 1)


def test_nodes_that_the_app_streams_itself_give_the_answer():
    clerk, shown = looping(), []

    async def serve():
        async with clerk.iter(REQUEST, usage_limits=UsageLimits(request_limit=2)) as run:
            async for node in run:
                if clerk.is_model_request_node(node) or clerk.is_call_tools_node(node):
                    async with node.stream(run.ctx) as events:
                        shown.extend([text_in(event) async for event in events])
        return run.result.output

    assert asyncio.run(serve()) == "".join(shown) == SORRY


def test_a_chat_front_end_gets_the_answer_and_no_error():
    message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": REQUEST}]}
    body = json.dumps({"trigger": "submit-message", "id": "c1", "messages": [message]})
    chat = VercelAIAdapter(looping(), VercelAIAdapter.build_run_input(body.encode()))

    async def read():
        return [chunk async for chunk in chat.run_stream()]

    chunks = asyncio.run(read())
    assert [chunk.delta for chunk in chunks if chunk.type == "text-delta"] == [SORRY]
    assert "error" not in [chunk.type for chunk in chunks]


@each_style
def test_refused_hand_offs_use_up_no_retries(style):
    world = scripted(triage=[HAND_OFF] * 3, billing=[])
    triage = handing_off(world, make_guard(max_hops=0, corrections=3))
    output, history = run_once(triage, REQUEST, style)
    assert (output, world.seen_by("billing")) == ("triage is done", [])
    assert told(world, "triage").count("Answer the user now") == 3
    assert_paired(history)


@pytest.mark.parametrize("corrections", [0, 1])
def test_a_stream_commits_to_a_hand_off_only_if_no_refusal_could_be_mended(corrections):
    world, events = scripted(triage=[HAND_OFF], billing=[]), []

    async def note(ctx, stream):
        events.extend([type(event) async for event in stream])

    triage = handing_off(world, make_guard(corrections=corrections))
    assert run_once(triage, REQUEST, "stream", event_stream_handler=note)[0] == "billing is done"
    assert (FinalResultEvent in events, len(world.seen)) == (not corrections, 2)


@pytest.mark.parametrize("fallback", [SORRY, None])
def test_a_stream_cannot_correct_an_output_function_of_another_name(fallback):
    world, caught = scripted(triage=[HAND_OFF], billing=[]), []
    guard = make_guard(
        max_hops=0, corrections=1, fallback_message=fallback, on_violation=caught.append
    )
    triage = handing_off(world, guard, "escalate")
    with capture_run_messages() as history:
        if fallback:
            output, history = run_once(triage, REQUEST, "stream")
            assert output == SORRY
        else:
            with pytest.raises(HopLimitExceeded):
                run_once(triage, REQUEST, "stream")
    assert (caught[-1].outcome, len(world.seen)) == ("fallback" if fallback else "stopped", 1)
    assert_paired(history)


@each_style
def test_an_agent_run_by_a_validator_is_not_corrected(style):
    world, caught = scripted(clerk=[], critic=[]), []
    guard = make_guard(
        max_hops=0, corrections=2, fallback_message=SORRY, on_violation=caught.append
    )
    clerk, critic = looping(world, guard), agent(world, "critic")

    @clerk.output_validator
    async def review(text: str) -> str:
        return (await critic.run(text)).output

    assert run_once(clerk, REQUEST, style)[0] == SORRY
    assert ([v.outcome for v in caught], len(world.seen)) == (["fallback"], 1)


@pytest.mark.parametrize("style", ["async", "stream", "events", "iter"])
def test_a_refused_transfer_in_the_apps_code_is_answered_once(style):
    world = scripted(triage=[], billing=[])
    guard = make_guard(max_hops=0, corrections=2, fallback_message=SORRY)
    triage, billing = instrument([agent(world, "triage"), agent(world, "billing")], guard)

    async def serve():
        async with guard.request(REQUEST):
            await arun(triage, REQUEST, style)
            answered = await arun(billing, "Yours.", style)
            with pytest.raises(HopLimitExceeded):
                await arun(triage, "No, yours.", style)
        return answered

    output, history = asyncio.run(serve())
    assert (output, history[-1].text, len(world.seen)) == (SORRY, SORRY, 1)


@pytest.mark.parametrize("style", ["async", "events", "iter"])
@pytest.mark.parametrize("fallback", [SORRY, None])
@pytest.mark.parametrize("beside", ["confirm", "pause", "final_result"])
def test_a_call_beside_the_stop_neither_pauses_nor_ends_the_run(style, fallback, beside):
    def pause(amount: int) -> str:
        raise ApprovalRequired

    world = scripted(clerk=[READ, [Call(beside, {"amount": 5}), READ]])
    clerk = looping(
        world,
        make_guard(max_tool_repeats=1, repeatable=["pause"], fallback_message=fallback),
        tools=[pause, Tool(world.tools["refund"], name="confirm", requires_approval=True)],
        output_type=[str, Receipt, DeferredToolRequests],
    )
    with capture_run_messages() as history:
        if fallback:
            assert run_once(clerk, REQUEST, style)[0] == history[-1].text == SORRY
        else:
            with pytest.raises(ToolLoopDetected):
                run_once(clerk, REQUEST, style)
    assert_paired(history)
    assert run_once(clerk, "Hello?", style, message_history=history)[0] == "clerk is done"


def test_a_stop_lets_a_running_call_finish_and_keeps_its_result():
    stopped = asyncio.Event()

    async def slow() -> str:
        await stopped.wait()
        for _ in range(20):
            await asyncio.sleep(0)
        return "paid"

    world = scripted(clerk=[[Call("slow"), READ]])
    guard = make_guard(
        budget=Budget(tool_calls=1), fallback_message=SORRY, on_violation=lambda _: stopped.set()
    )
    output, history = run_once(looping(world, guard, tools=[slow]), REQUEST, "async")
    assert (output, history[2].parts[0].content) == (SORRY, "paid")


@pytest.mark.parametrize("first", [False, True])
def test_under_two_guards_the_one_that_stops_gives_its_answer(first):
    guards = [make_guard(name="other", fallback_message="Not this one.")]
    guards.insert(int(first), make_guard(max_tool_repeats=1, fallback_message=SORRY))
    assert instrument(looping(guard=guards[0]), guards[1]).run_sync(REQUEST).output == SORRY


def test_a_stop_in_another_guards_request_is_the_tools_own_error():
    world = scripted(boss=[Call("ask"), Say("Never said.")])
    other = make_guard(name="other", max_tool_repeats=1)
    read = other.tool(world.tools["read_records"])

    def ask() -> str:
        with other.request("Read."):
            return read() + read()

    with pytest.raises(ToolLoopDetected):
        instrument(agent(world, "boss", tools=[ask]), make_guard()).run_sync(REQUEST)
    assert len(world.seen) == 1
