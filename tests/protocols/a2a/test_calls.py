"""What one call takes along, and what comes back."""

import asyncio
import contextlib

import httpx
import pytest
from a2a.client import ClientConfig, ClientFactory
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Part,
    SubscribeToTaskRequest,
    TaskState,
)
from a2a.utils.errors import InternalError, InvalidParamsError
from google.protobuf.struct_pb2 import Value

import hopguard
from hopguard import Budget, BudgetExceeded, HandoffRefused, HopLimitExceeded, ToolBlocked
from tests.observability.servers import eventually
from tests.protocols.a2a import calling
from tests.protocols.a2a.calling import BINDINGS, STYLES, WORDS, ask, connect, start, wait
from tests.protocols.a2a.serving import log, open_gate
from tests.remote.team import LONG_WORDS, NO_ERASING, make_guard

pytestmark = pytest.mark.anyio
every_way = pytest.mark.parametrize("way", [(s, b) for s in STYLES for b in BINDINGS], ids="-".join)


async def as_triage(guard, work):
    async def triage(task):
        return await work

    with contextlib.closing(work):
        return await guard.agent(triage)(WORDS)


def is_spent(guard):
    """Whether the open request's budget has no room for one more tool call."""
    try:
        guard.tool(lambda: None, name="note")()
    except BudgetExceeded:
        return True
    return False


@every_way
async def test_the_far_agent_gets_the_users_words_for_one_hop(billing, way):
    guard = make_guard(max_hops=1)
    async with connect(f"{billing}/agent", guard, *way) as client:
        with guard.request(WORDS) as request:
            answer = await as_triage(guard, ask(client, metadata={"own": 1}))
    assert answer.state == TaskState.TASK_STATE_COMPLETED
    assert answer.facts["input"] == f"{WORDS}\n\na refund"
    assert answer.facts["request"] == WORDS
    assert answer.facts["metadata"] == ["own"]
    assert answer.facts["extensions"] == ["urn:hopguard:a2a:envelope:v1"]
    assert (request.hops, request.path) == (1, ("triage", "billing"))
    assert not any(event.metadata for event in answer.events)


async def test_long_words_need_no_store(billing):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard) as client:
        with guard.request(LONG_WORDS):
            assert (await ask(client)).facts["request"] == LONG_WORDS


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (["one", None, "two"], [f"{WORDS}\n\none", None, "two"]),
        ([None], [None, WORDS]),
        ([WORDS, None], [WORDS, None]),
    ],
)
async def test_a_messages_other_parts_keep_their_places(billing, sent, read):
    guard = make_guard()
    parts = [Part(text=text) if text else Part(data=Value(number_value=7)) for text in sent]
    async with connect(f"{billing}/agent", guard) as client:
        with guard.request(WORDS):
            answer = await ask(client, parts=parts)
    assert answer.facts["parts"] == [{"text": text} if text else {"data": 7} for text in read]


async def test_constraints_go_between_the_words_and_the_task(billing):
    guard = make_guard(constraints=[NO_ERASING])
    async with connect(f"{billing}/agent", guard) as client:
        with guard.request(WORDS):
            answer = await ask(client, parts=[Part(text=WORDS), Part(text="a refund")])
    text = answer.facts["input"]
    assert text.count(WORDS) == 1
    assert text.index(WORDS) < text.index("C1") < text.index("a refund")


async def test_the_stored_task_has_neither_the_envelope_nor_the_users_words(billing):
    guard, sent = make_guard(constraints=[NO_ERASING]), calling.request("pause")
    async with connect(f"{billing}/agent", guard) as client, connect(f"{billing}/agent") as other:
        with guard.request("Refund card 4242, please."):
            answer = await start(client, sent)
            await ask(client, "pause", task=answer.task, text="order 7")
        stored = await other.get_task(GetTaskRequest(id=answer.task))
    assert [m.parts[0].text for m in stored.history] == ["a refund", "Which?", "order 7"]
    assert "hg1." not in str(stored.history)
    assert "card 4242" not in str(stored)
    assert list(stored.metadata) == ["hopguard-reply"]
    assert not sent.metadata


@every_way
async def test_the_callers_constraints_gate_the_far_tools(billing, tag, way):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard, *way) as client:
        with guard.request(WORDS, constraints=[NO_ERASING]):
            with pytest.raises(ToolBlocked) as caught:
                await ask(client, "erase", tag=tag)
            await ask(client, "look", tag=tag)  # the request goes on
        with guard.request(WORDS):
            await ask(client, "erase", tag=tag)
    assert caught.value.constraint_ids == ("C1",)
    assert log(billing, tag) == ["ran", "ran", "seen", "ran", "erased"]


@every_way
@pytest.mark.parametrize(
    ("steps", "error"),
    [
        (["look"], None),
        (["message"], None),
        (["look", "pause"], None),
        (["look", "crash"], InternalError),
        (["crash early"], InternalError),
        (["look", "object"], InvalidParamsError),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
async def test_what_was_spent_comes_back_exactly_once(billing, way, steps, error):
    guard = make_guard(budget=Budget(tool_calls=2))
    async with connect(f"{billing}/agent", guard, *way) as client:
        with pytest.raises(BudgetExceeded), guard.request(WORDS) as request:
            with contextlib.suppress(error or ()):
                answer = await as_triage(guard, ask(client, *steps))
                if answer.task:
                    await client.get_task(GetTaskRequest(id=answer.task))
                assert (answer.state == TaskState.TASK_STATE_FAILED) == bool(error)
            spent = [is_spent(guard), is_spent(guard)]
    assert (request.hops, spent) == (1, [False, True])


@pytest.mark.parametrize("binding", BINDINGS)
async def test_an_executors_own_error_arrives_as_it_was(billing, binding):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard, binding=binding) as client:
        with guard.request(WORDS), pytest.raises(InvalidParamsError, match="No such") as caught:
            await ask(client, "object")
    assert caught.value.data == {"order": "7"}


@pytest.mark.parametrize("style", STYLES)
async def test_trying_a_failed_call_again_is_no_repeat(billing, style):
    guard = make_guard(max_repeats=1)
    async with connect(f"{billing}/agent", guard, style) as client:

        async def persist():
            for _ in range(3):
                with contextlib.suppress(InternalError):
                    await ask(client, "crash")
            return await ask(client)

        with guard.request(WORDS) as request:
            answer = await as_triage(guard, persist())
    assert (answer.state, request.hops) == (TaskState.TASK_STATE_COMPLETED, 4)


async def test_the_callers_budget_stops_the_far_agent(billing, tag):
    guard = make_guard(budget=Budget(tokens=25))
    async with connect(f"{billing}/agent", guard) as client:
        with pytest.raises(BudgetExceeded), guard.request(WORDS):
            await ask(client, "model", "model", "look", tag=tag)
            await ask(client, "model", "look", tag=tag)
    assert log(billing, tag) == ["ran", "seen", "ran"]


async def test_a_task_that_nobody_polls_is_still_a_hop(billing, tag):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard, "forgotten") as client:
        with guard.request(WORDS) as request:
            await as_triage(guard, start(client, calling.request("wait", tag=tag)))
    open_gate(billing, tag)
    assert request.hops == 1


@pytest.mark.parametrize("how", ["subscribe", "list", "cancel", "sign in", "leave"])
async def test_every_way_to_a_later_result_brings_its_reply(billing, tag, how):
    guard = make_guard(budget=Budget(tool_calls=2))
    steps = {"sign in": ["look", "sign in", "wait"], "leave": ["look", "leave"]}
    style = "blocking" if how in steps else "forgotten"
    async with (
        connect(f"{billing}/agent", guard, style) as client,
        connect(f"{billing}/agent", guard, "streamed") as streaming,
        connect(f"{billing}/agent") as outsider,
    ):
        with pytest.raises(BudgetExceeded), guard.request(WORDS):
            answer = await start(
                client, calling.request(*steps.get(how, ["look", "wait"]), tag=tag)
            )
            eventually(lambda: "seen" in log(billing, tag))
            if how == "subscribe":
                async for _ in streaming.subscribe(SubscribeToTaskRequest(id=answer.task)):
                    open_gate(billing, tag)
            elif how == "cancel":
                await client.cancel_task(CancelTaskRequest(id=answer.task))
            elif how != "leave":
                open_gate(billing, tag)
                while answer.state != TaskState.TASK_STATE_COMPLETED:
                    answer.read(await outsider.get_task(GetTaskRequest(id=answer.task)))
                context_id = answer.events[-1].context_id
                await client.list_tasks(ListTasksRequest(context_id=context_id))
            spent = [is_spent(guard), is_spent(guard)]
    assert spent == [False, True]


async def test_an_answer_does_not_wait_for_the_executor_to_return(billing, tag):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard) as client:
        with guard.request(WORDS) as request:
            await ask(client, "linger", tag=tag)
            guard.agent(lambda task: None, name="reviewer")("check it")
    open_gate(billing, tag)
    assert request.path == ("billing", "reviewer")


async def test_requests_that_share_a_client_stay_apart(billing):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard, "polled") as client:

        async def serve(n):
            with guard.request(f"User {n} wants a refund.", constraints=[NO_ERASING] * (n % 2)):
                try:
                    return (await ask(client, "erase")).facts["request"]
                except ToolBlocked:
                    return "blocked"

        answers = await asyncio.gather(*map(serve, range(12)))
    assert answers == ["blocked" if n % 2 else f"User {n} wants a refund." for n in range(12)]


async def test_another_requests_poll_takes_no_reply(billing, tag):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard, "forgotten") as client:
        with guard.request(WORDS, constraints=[NO_ERASING]):
            answer = await start(client, calling.request("wait", "erase", tag=tag))
            open_gate(billing, tag)
            with guard.request("Another user's words.") as other:
                await wait(client, answer)
            assert (answer.state, other.violations) == (TaskState.TASK_STATE_FAILED, ())
            with pytest.raises(ToolBlocked):
                await client.get_task(GetTaskRequest(id=answer.task))


@every_way
async def test_a_peer_without_hopguard_works_as_before(billing, way):
    guard = make_guard()
    async with connect(f"{billing}/plain", guard, *way) as client:
        with guard.request(WORDS, constraints=[NO_ERASING]):
            served = await ask(client, "erase")
    async with connect(f"{billing}/agent", None, *way) as outsider:
        asked = await ask(outsider, "erase", text=WORDS)
    assert (served.facts["input"], served.facts["request"]) == ("a refund", None)
    assert [asked.facts[key] for key in ("input", "request", "path")] == [WORDS, WORDS, ["billing"]]
    assert not any(event.metadata for event in asked.events)


async def test_an_outside_caller_gets_an_executors_error_as_before(billing):
    async with connect(f"{billing}/agent") as outsider:
        with pytest.raises(InternalError, match="No database") as caught:
            await ask(outsider, "crash")
    assert not caught.value.data


@every_way
@pytest.mark.parametrize("step", ["stray", "quote stray"])
async def test_an_outside_caller_sees_only_the_summary(billing, way, step):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard, *way) as client:
        with pytest.raises(hopguard.UnknownReceiver) as caught, guard.request(WORDS):
            await ask(client, step)
    async with connect(f"{billing}/agent", None, *way) as outsider:
        answer = await ask(outsider, step)
    assert "card 4242" in str(caught.value)
    assert (answer.state, answer.text) == (TaskState.TASK_STATE_FAILED, caught.value.summary)
    assert "card 4242" not in str(answer.events)


async def test_a_blocked_tool_that_the_executor_reports_as_a_failure_is_still_raised(billing):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard) as client, connect(f"{billing}/agent") as person:
        with guard.request(WORDS, constraints=[NO_ERASING]):
            task = (await ask(client, "pause")).task
            with pytest.raises(ToolBlocked) as caught:
                await ask(client, "report erase")
        answer = await ask(person, "report erase", task=task)
    assert (answer.state, answer.text) == (TaskState.TASK_STATE_FAILED, caught.value.summary)


@pytest.mark.parametrize("constraints", [[], [NO_ERASING]], ids=["free", "constrained"])
async def test_work_that_outlasts_the_executor_keeps_the_constraints(billing, tag, constraints):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard) as client:
        with guard.request(WORDS, constraints=constraints):
            await ask(client, "erase later", tag=tag)
    open_gate(billing, tag)
    assert eventually(lambda: log(billing, tag)[1:]) == [
        "tool_blocked" if constraints else "erased"
    ]


async def test_an_executor_with_no_name_leaves_the_hop_to_its_own_agents(billing, tag):
    guard, url = make_guard(max_hops=1), f"{billing}/unnamed"
    async with connect(url, guard) as client, connect(url) as outsider:
        with guard.request(WORDS) as request:
            await as_triage(guard, ask(client, "clerk", tag=tag))
        await ask(outsider, "clerk", tag=tag)
    assert (request.hops, request.path) == (1, ("triage", "clerk"))
    assert log(billing, tag)[:2] == ["ran", f"{WORDS}\n\ngo"]
    assert "ALL my orders" not in log(billing, tag)[3]


async def test_an_outside_message_needs_no_text(billing):
    async with connect(f"{billing}/agent") as outsider:
        answer = await ask(outsider, parts=[Part(data=Value(number_value=7))])
    assert (answer.facts["parts"], answer.facts["path"]) == ([{"data": 7}], ["billing"])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("steps", [["look"], ["message"], ["pause"]], ids=lambda steps: steps[0])
async def test_a_peer_that_ignores_the_envelope_is_warned_of_once(billing, caplog, style, steps):
    guard = make_guard()
    for path, warnings in [("agent", 0), ("legacy", 0), ("plain", 1), ("plain", 1)]:
        async with connect(f"{billing}/{path}", guard, style) as client:
            with guard.request(WORDS):
                await ask(client, *steps)
        assert caplog.text.count("without opening its envelope") == warnings


@pytest.mark.parametrize("style", STYLES)
async def test_joining_a_persons_task_is_not_taken_for_an_ignored_envelope(billing, caplog, style):
    guard, url = make_guard(), f"{billing}/agent"
    async with connect(url) as person, connect(url, guard, style) as client:
        task = (await ask(person, "pause")).task
        with guard.request(WORDS):
            await ask(client, task=task)
    assert not caplog.records


async def test_a_corrected_hop_leaves_the_callers_request_running(billing):
    guard = make_guard(max_hops=0, corrections=1)
    async with connect(f"{billing}/correcting", guard) as client:
        with guard.request(WORDS), pytest.raises(HopLimitExceeded) as caught:
            await as_triage(guard, ask(client))
    assert caught.value.outcome == "corrected"


@pytest.mark.parametrize("style", STYLES)
async def test_the_sdks_older_handler(billing, style):
    guard = make_guard()
    async with connect(f"{billing}/legacy", guard, style) as client:
        with guard.request(WORDS, constraints=[NO_ERASING]):
            assert (await ask(client, "look")).facts["request"] == WORDS
            with pytest.raises(ToolBlocked):
                await ask(client, "erase")


async def test_an_envelope_that_came_in_an_http_header_still_binds(billing, tag):
    guard = make_guard()
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        hopguard.instrument(http, guard, hosts=[billing])
        config = ClientConfig(streaming=False, httpx_client=http)
        client = ClientFactory(config).create(calling.card(f"{billing}/http/a"))
        with guard.request(WORDS, constraints=[NO_ERASING]):
            answer = await ask(client, "erase", tag=tag)
    assert "C1" in answer.text
    assert log(billing, tag) == ["ran"]


async def test_a_message_sent_after_its_request_has_ended_is_warned_of(billing, caplog):
    guard = make_guard()
    async with connect(f"{billing}/agent", guard) as client:
        assert (await ask(client)).facts["request"] == "a refund"
        assert not caplog.records
        with guard.request(WORDS):
            late = asyncio.ensure_future(ask(client))
        assert (await late).facts["request"] == "a refund"
    assert "after its request had ended" in caplog.text


async def through_a_proxy(url, guard, *steps, **rules):
    async with connect(url, guard, proxy=True) as client:

        @guard.agent(**rules)
        async def stub(task):
            return await ask(client, *steps)

        @guard.agent
        async def triage(task):
            return await stub("a refund")

        return await triage(WORDS)


async def test_the_far_agent_takes_a_proxys_place(billing):
    guard = make_guard(max_hops=1)
    with guard.request(WORDS) as request:
        answer = await through_a_proxy(f"{billing}/agent", guard, "erase")
    assert (answer.facts["path"], request.hops) == (["triage", "billing"], 1)
    assert WORDS in answer.facts["input"]


async def test_a_proxys_limits_bind_the_far_agent(billing):
    guard, url = make_guard(), f"{billing}/agent"
    with guard.request(WORDS):
        answer = await through_a_proxy(url, guard, "look", tools=["look"], verbatim="withhold")
        with pytest.raises(ToolBlocked):
            await through_a_proxy(url, guard, "erase", tools=["look"])
    assert answer.facts["input"] == "a refund"


async def test_the_far_agents_rules_see_the_sender_behind_a_proxy(billing):
    guard = make_guard()
    with pytest.raises(HandoffRefused, match="'triage' to 'billing'"), guard.request(WORDS):
        await through_a_proxy(f"{billing}/picky", guard)


@pytest.mark.parametrize("proxy", [True, False])
async def test_the_far_agent_inherits_its_callers_tools(billing, tag, proxy):
    guard = make_guard(inherit_tools=True)
    guard.declare("triage", tools=["look"])
    async with connect(f"{billing}/agent", guard, proxy=proxy) as client:

        @guard.agent
        async def stub(task):
            return await ask(client, "look", "erase", tag=tag)

        @guard.agent
        async def triage(task):
            return await stub(task)

        with guard.request(WORDS), pytest.raises(ToolBlocked):
            await triage(WORDS)
    assert log(billing, tag) == ["ran", "seen"]
