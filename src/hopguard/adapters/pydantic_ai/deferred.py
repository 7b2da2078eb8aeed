"""Calls that the app makes for the agent: they pass the gate now, and succeed or fail later."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic_ai import DeferredToolResults, ToolDenied
from pydantic_ai.messages import ModelMessage, ModelRequest, ToolCallPart, ToolReturnPart
from pydantic_ai.tools import ToolDefinition

from hopguard.adapters.pydantic_ai.agents import PydanticRunState
from hopguard.adapters.pydantic_ai.endings import open_calls


async def clear_external(
    state: PydanticRunState, call: ToolCallPart, tool: ToolDefinition | None
) -> None:
    """Gate a call that the app is to make after the run."""
    if (key := (call.tool_call_id, call.tool_name)) not in state.gated:
        schema = tool.parameters_json_schema if tool else None
        cleared = await state.agent.acall_tool(call.tool_name, call.args or {}, schema=schema)
        cleared.failed = True  # until its result comes
        cleared.end()
        state.gated.add(key)
        state.deferred.add(key)


def report_resumed(
    state: PydanticRunState, history: Sequence[ModelMessage], results: DeferredToolResults
) -> None:
    """Report the calls that succeeded in the app during a pause, before the approved calls run."""
    for call in open_calls(history):
        if call.tool_call_id in results.calls and _is_success(results.calls[call.tool_call_id]):
            state.agent.tool_succeeded(call.tool_name)


def report_handled(state: PydanticRunState, request: ModelRequest) -> None:
    """Report the calls that a `HandleDeferredToolCalls` has made, with no pause."""
    for part in request.parts if state.deferred else ():
        if not isinstance(part, ToolReturnPart):
            continue
        if part.outcome == "success" and (part.tool_call_id, part.tool_name) in state.deferred:
            state.agent.tool_succeeded(part.tool_name)
    state.deferred.clear()


def _is_success(result: object) -> bool:
    # Recognise a `RetryPromptPart` by its kind, to avoid importing the deprecated class.
    is_retry = getattr(result, "part_kind", None) == "retry-prompt"
    return not (is_retry or isinstance(result, (Exception, ToolDenied)))
