"""The gate on function tools, which MCP tools and agents used as tools also are."""

from __future__ import annotations

from typing import Any

from agent_framework import Content, FunctionInvocationContext

from hopguard import ToolBlocked
from hopguard.adapters import PatchedCall
from hopguard.adapters.agent_framework.frames import AgentFrameworkFrame, framework_span


async def explain_refusal(call: PatchedCall, _: AgentFrameworkFrame) -> Any:
    try:
        return await call.proceed()
    except ToolBlocked as error:
        if call["tool_call_id"] is None:
            raise  # the app's own code made the call
        return [Content.from_text(str(error))]


async def gate(call: PatchedCall, caller: AgentFrameworkFrame) -> Any:
    tool, visit = call.instance, caller.in_control()
    arguments = {
        name: value
        for name, value in call["call_kwargs"].items()
        if not isinstance(value, FunctionInvocationContext)
    }
    span = framework_span()
    cleared = await visit.agent.acall_tool(tool.name, arguments, schema=tool.parameters, span=span)
    frame = AgentFrameworkFrame(caller.state, under=cleared, visit=visit)
    try:
        with cleared, frame.entered():
            return await call.proceed()
    finally:
        frame.ended = True
