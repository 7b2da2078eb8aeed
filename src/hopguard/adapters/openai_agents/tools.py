"""The gate on function tools, which include MCP tools and agents that are used as tools."""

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
    """Report a response to the guard while the SDK matches the response's calls to tools.

    By default the SDK raises on an unknown tool, so the first pass is lenient. Unless the guard
    refuses every unknown call, the matching runs again with the app's own setting.
    """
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
    # Take the state from the run's config, not from the frame. In an unguarded run, such as a
    # guardrail's, the frame belongs to the run around it.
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
        # Return the violation as a result, because the SDK would wrap an exception raised here. If
        # the request has been stopped, the violation is raised before the next model call.
        state.corrected |= error.outcome != "blocked"
        return _FunctionToolInvocationResult(result_for(error), is_sdk_generated_error=True)


def _schema(tool: FunctionTool) -> dict[str, Any]:
    """Return the tool's schema, marked as validated if ``@function_tool`` made the tool.

    Such a tool converts its arguments. Only a private attribute shows how a tool was made.
    """
    body = getattr(tool.on_invoke_tool, "_invoke_tool_impl", None)
    converts = getattr(body, "__qualname__", "").startswith("function_tool.")
    return validated(tool.params_json_schema) if converts else tool.params_json_schema


async def on_failure(call: PatchedCall, _: OpenAIFrame) -> Any:
    """Mark the running tools as failed, before the SDK turns their error into text.

    If the error comes from a refused delegation, raise the violation for `gate` to handle.
    """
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
    """Don't let a tool's result end the run if the guard refused a call in this turn.

    Under ``stop_on_first_tool``, a refusal meant for the model would become the user's answer.
    """
    if frame.state.corrected:
        return ToolsToFinalOutputResult(is_final_output=False)
    return await call.proceed()
