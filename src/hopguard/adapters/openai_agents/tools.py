"""The gate on function tools, which MCP tools and agents used as tools also are."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import Any

from agents import FunctionTool, ToolsToFinalOutputResult
from agents.tool import _FunctionToolInvocationResult  # what the patched function returns

from hopguard import Violation
from hopguard.adapters import PatchedCall, current_tools, result_for, validated, violation_in
from hopguard.adapters.openai_agents.agents import FRAMES, OpenAIFrame, OpenAIRunState


def sort_calls(call: PatchedCall, _: OpenAIFrame) -> Any:
    """The SDK matches a response's calls to its tools, and by default raises if one has none."""
    config = call["run_config"]
    state = getattr(config, "call_model_input_filter", None)
    if not (isinstance(state, OpenAIRunState) and state.awaits_model):
        return call.proceed()
    lenient = dataclasses.replace(config, tool_not_found_behavior="return_error_to_model")
    calls = call.proceed(run_config=lenient)
    unknown = [one.tool_call for one in calls.function_tools_not_found]
    return calls if state.responded(call["response"], call["handoffs"], unknown) else call.proceed()


async def gate(call: PatchedCall, _: OpenAIFrame) -> Any:
    tool, context = call["function_tool"], call["context"]
    # The frame may be that of a run around this one, such as a guardrail's, which isn't guarded.
    state = getattr(context.run_config, "call_model_input_filter", None)
    if not isinstance(state, OpenAIRunState):
        return await call.proceed()
    agent, schema = await state.in_control(context.agent), lambda: _schema(tool)
    try:
        cleared = await agent.acall_tool(tool.name, call["arguments"], schema=schema)
        with cleared, FRAMES.at(OpenAIFrame(state, in_tool=True)):
            deadline = time.monotonic() + (tool.timeout_seconds or math.inf)
            result = await call.proceed()
            cleared.failed |= result.is_sdk_generated_error or time.monotonic() >= deadline
            return result
    except Violation as error:
        # Raised from here, the SDK would wrap it. A trip is raised before the next model call.
        state.corrected |= error.outcome != "blocked"
        return _FunctionToolInvocationResult(result_for(error), is_sdk_generated_error=True)


def _schema(tool: FunctionTool) -> dict[str, Any]:
    """Private: nothing public says that ``@function_tool`` made it, which converts arguments."""
    body = getattr(tool.on_invoke_tool, "_invoke_tool_impl", None)
    converts = getattr(body, "__qualname__", "").startswith("function_tool.")
    return validated(tool.params_json_schema) if converts else tool.params_json_schema


async def on_failure(call: PatchedCall, _: OpenAIFrame) -> Any:
    """The SDK is about to turn a tool's error into text. A refused delegate's goes to `gate`."""
    tools, violation = current_tools(), violation_in(call["error"])
    for tool in tools:
        tool.failed = True
    if tools and violation is not None and violation.outcome != "blocked":
        raise violation
    return await call.proceed()


async def on_mcp_result(call: PatchedCall, _: OpenAIFrame) -> Any:
    result = await call.proceed()
    for tool in current_tools():  # mcp 2 renamed the field
        tool.failed |= bool(getattr(result, "is_error", None) or getattr(result, "isError", None))
    return result


async def unless_refused(call: PatchedCall, frame: OpenAIFrame) -> Any:
    """Under ``stop_on_first_tool``, a refusal meant for the model would be the user's answer."""
    if frame.state.corrected:
        return ToolsToFinalOutputResult(is_final_output=False)
    return await call.proceed()
