"""The gate around a tool's body. By then the app's callbacks are done with its arguments."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import wrapt
from google.adk.agents import BaseAgent
from google.adk.agents.llm.task._finish_task_tool import FinishTaskTool
from google.adk.flows.llm_flows.tools import _caller
from google.adk.tools.agent_tool import _TaskAgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.tools.tool_context import ToolContext
from google.adk.tools.transfer_to_agent_tool import transfer_to_agent
from google.adk.workflow import BaseNode
from google.adk.workflow._tool_node import _ToolNode  # what a Workflow makes of a tool
from opentelemetry import trace

from hopguard import ToolBlocked
from hopguard.adapters import AgentRun, PatchedCall
from hopguard.adapters.google_adk.frames import AdkFrame, AdkPosition
from hopguard.adapters.google_adk.lines import AgentLine, called
from hopguard.adapters.google_adk.spec import ADAPTER

# The patch on `_live_caller` is optional only where `_caller` still makes the live calls itself.
if not hasattr(_caller, "_execute_single_prepared_call_live"):
    from google.adk.flows.llm_flows.tools import _live_caller

    ADAPTER.require(_live_caller, "_execute_single_prepared_call")

Body = Callable[[], Awaitable[Any]]
# ADK adds these itself. Two carry an agent's answer, and the third has no body.
_PLUMBING = (FinishTaskTool, SetModelResponseTool, _TaskAgentTool)


def refusal(error: ToolBlocked) -> dict[str, str]:
    return {"error": str(error)}


async def execute(call: PatchedCall, frame: AdkFrame) -> Any:
    if (position := frame.position) is None:
        return await call.proceed()
    gated = functools.partial(_run, position, call["prepared_call"], call["tool_runner"])
    return await call.proceed(tool_runner=gated)


async def _run(position: AdkPosition, call: Any, body: Body) -> Any:
    tool, span = call.tool, trace.get_current_span()
    if getattr(tool, "func", None) is transfer_to_agent:
        span.update_name(tool.name)  # the handoff's span shows this step
        return await body()
    if isinstance(tool, _PLUMBING) or (agent := position.acting()) is None:
        return await body()
    result = await _gate(agent, tool, call.function_args, body, span)
    if call.tool_context.actions.transfer_to_agent:
        position.context = call.function_args
    return result


async def _gate(
    agent: AgentRun, tool: BaseTool, arguments: dict[str, Any], body: Body, span: trace.Span | None
) -> Any:
    try:
        call = await agent.acall_tool(tool.name, arguments, schema=lambda: _schema(tool), span=span)
    except ToolBlocked as error:
        return refusal(error)
    try:
        with AdkPosition(called(call, arguments), agent, call).inside():
            result = await body()
    except BaseException as error:
        call.end(error)
        raise
    call.end()
    return result


def _schema(tool: BaseTool) -> dict[str, Any] | None:
    declaration = tool._get_declaration()  # the only way to a tool's parameters
    if declaration is None:
        return None
    if declaration.parameters is not None:
        return declaration.parameters.model_dump(mode="json", by_alias=True, exclude_none=True)
    return declaration.parameters_json_schema


def schema_of_task(agent: BaseAgent) -> Callable[[], dict[str, Any] | None]:
    return lambda: _schema(_TaskAgentTool(agent))


def gated_node(node: BaseNode, line: AgentLine) -> BaseNode:
    """A tool that is a Workflow's node has no agent to call it, so it is a step of its own."""
    if not isinstance(node, _ToolNode):
        return node
    tool = node.tool

    class GatedNodeTool(wrapt.ObjectProxy):  # type: ignore[type-arg]
        async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
            def body() -> Awaitable[Any]:
                return tool.run_async(args=args, tool_context=tool_context)

            step = await line.start(node.name, tool_context.branch, None)
            try:
                return await _gate(step, tool, args, body, None)
            finally:
                step.end()
                line.finished(step, tool_context.branch)

    return node.model_copy(update={"tool": GatedNodeTool(tool)})
