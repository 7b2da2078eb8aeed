"""The gate on function tools, which MCP tools and agents used as tools also are."""

from __future__ import annotations

from typing import Any

# Private, because no public hook wraps a tool's body: `on_tool_start` can only abort the run, and
# a tool guardrail must be put on each tool, shows in the run's result and is skipped on a resume.
from agents.run_internal import tool_execution
from agents.tool import _FunctionToolInvocationResult

from hopguard import Violation
from hopguard.adapters import patch
from hopguard.adapters.openai_agents._watch import Watch


def gate_function_tools() -> None:
    patch("openai-agents", [(tool_execution, "_invoke_function_tool_with_metadata", _invoke)])


async def _invoke(original: Any, /, *, function_tool: Any, context: Any, arguments: str) -> Any:
    async def body() -> Any:
        return await original(function_tool=function_tool, context=context, arguments=arguments)

    watch = getattr(context.run_config, "call_model_input_filter", None)
    if not isinstance(watch, Watch):
        return await body()
    agent = await watch.in_control(context.agent)
    schema = function_tool.params_json_schema
    try:
        with await agent.acall_tool(function_tool.name, arguments, schema=schema):
            return await body()
    except Violation as error:
        # Raised from here, the SDK would wrap it. A trip is raised before the next model call.
        return _FunctionToolInvocationResult(str(error), is_sdk_generated_error=True)
