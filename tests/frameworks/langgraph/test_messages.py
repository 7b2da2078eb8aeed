"""``@guard.agent`` and ``hopguard.filters`` on LangChain's own messages, with no graph."""

import pytest
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    HumanMessage,
    HumanMessageChunk,
    SystemMessage,
    SystemMessageChunk,
    ToolMessage,
    convert_to_openai_messages,
)

from hopguard import filters
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, RULE

CALL = {"name": "read_records", "args": {}, "id": "1"}
RESULT = ToolMessage("3 rows", tool_call_id="1")
TEXT = {"type": "text", "text": "Looking."}
CALLERS = [
    AIMessage("Looking.", tool_calls=[CALL]),
    AIMessage([TEXT, {"type": "tool_call", **CALL}], tool_calls=[CALL]),
    AIMessage([TEXT, {"type": "tool_use", "id": "1", "input": {}}], tool_calls=[CALL]),
    AIMessage([TEXT, {"type": "function_call", "call_id": "1"}], tool_calls=[CALL]),
    AIMessage("Looking.", invalid_tool_calls=[{**CALL, "args": "{", "error": None}]),
    AIMessageChunk("Looking.", tool_call_chunks=[{**CALL, "args": "{}", "index": 0}]),
]


def received(messages):
    guard = make_guard()
    triage = guard.agent(lambda: None, name="triage")
    billing = guard.agent(lambda messages: list(messages), name="billing")
    with guard.request(REQUEST):
        triage()
        return billing(messages)


@pytest.mark.parametrize(
    "messages",
    [
        [HumanMessage("A paraphrase.")],
        [SystemMessage("Be brief."), AIMessage("Over to you.")],
        [AIMessage("Over to you.")],
        [RESULT],
        [ChatMessage("A paraphrase.", role="user")],
        [HumanMessageChunk(REQUEST)],
    ],
)
def test_the_request_reaches_a_provider_once_in_the_user_role(messages):
    got = received(messages)
    said = [m["content"] for m in convert_to_openai_messages(got) if m["role"] == "user"]
    assert (said.count(REQUEST), "".join(said).count(RULE)) == (1, 1)
    assert [m for m in got if m in messages] == messages
    assert not any(m.model_extra for m in got)


@pytest.mark.parametrize("caller", CALLERS)
def test_remove_tools_leaves_no_trace_of_a_call(caller):
    before = caller.model_copy(deep=True)
    (kept,) = filters.remove_tools([caller, RESULT])
    assert (kept.content_blocks, kept.tool_calls, kept.invalid_tool_calls) == ([TEXT], [], [])
    assert caller == before


@pytest.mark.parametrize("caller", CALLERS)
def test_keep_last_keeps_a_result_only_with_its_call(caller):
    assert filters.keep_last(2)([caller, RESULT]) == [caller, RESULT]
    assert filters.keep_last(1)([caller, RESULT]) == []


def test_remove_system_knows_chunks():
    user = HumanMessage("Hi")
    assert filters.remove_system([SystemMessage("a"), SystemMessageChunk("b"), user]) == [user]
