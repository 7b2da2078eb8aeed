"""The SDK's ``MCPServer``: the door is middleware, and the gate is around its ``call_tool``.

As middleware the gate would miss what later middleware and extensions do to a call, and would see
a violation in a tool's body only as an error's text.
"""

from __future__ import annotations

import functools
from typing import Any

from mcp.server import MCPServer, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult
from pydantic import BaseModel

from hopguard import Guard
from hopguard._remote import calls
from hopguard.adapters import validated
from hopguard.adapters.mcp.doors import McpDoor
from hopguard.adapters.mcp.gates import McpGate, ServedTool, decorated_names
from hopguard.adapters.mcp.messages import CALL_TOOL, envelope_in, text_content
from hopguard.adapters.mcp.spec import SERVERS

_TRACING = "OpenTelemetryMiddleware"


def attach(
    server: MCPServer, guard: Guard, *, require_envelope: bool = False, max_age: float = 300
) -> MCPServer:
    SERVERS.require(server, "_tool_manager")
    door = McpDoor(server, guard, require_envelope, max_age)
    gate, call_tool = McpGate(door.config, ToolError, _succeeded), server.call_tool

    @functools.wraps(call_tool)
    async def gated(name: str, arguments: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        tool = await _describe(server, name, arguments)
        return await gate.run(server, tool, lambda: call_tool(name, arguments, *args, **kwargs))

    vars(server)["call_tool"] = gated
    # Outside the app's own middleware, but inside the SDK's, which resets the trace context.
    kinds = [type(layer).__name__ for layer in server.middleware]
    place = kinds.index(_TRACING) + 1 if _TRACING in kinds else 0
    server.middleware.insert(place, functools.partial(_admit, door))
    return server


async def _admit(
    door: McpDoor, ctx: ServerRequestContext[Any], call_next: CallNext
) -> HandlerResult:
    if ctx.method != CALL_TOOL:
        return await call_next(ctx)
    envelope = envelope_in((ctx.params or {}).get("_meta"))
    if envelope is not None:
        ctx = ctx.with_meta({calls.ENVELOPE: None})  # or a tool that forwards `_meta` would send it
    result, error, ours = await door.serve(envelope, lambda: call_next(ctx))
    if error is not None:
        return {
            "content": text_content(error),
            "isError": True,
            "resultType": "complete",
            "_meta": ours,
        }
    if isinstance(result, BaseModel):  # the app's middleware has answered
        result = result.model_dump(by_alias=True, mode="json", exclude_none=True)
    answer: dict[str, Any] = result or {}
    return {**answer, "_meta": {**(answer.get("_meta") or {}), **ours}} if ours else answer


async def _describe(server: MCPServer, name: str, arguments: dict[str, Any]) -> ServedTool:
    # Only the private manager knows which strings the SDK will parse as JSON.
    if (tool := server._tool_manager.get_tool(name)) is not None:
        parsed = tool.fn_metadata.pre_parse_json(arguments)
        return ServedTool((name, *decorated_names(tool.fn)), parsed, validated(tool.parameters))
    # A subclass may list tools of its own.
    listed = {one.name: one.input_schema for one in await server.list_tools()}
    return ServedTool((name,), arguments, listed.get(name))


def _succeeded(result: Any) -> bool:
    return isinstance(result, CallToolResult) and not result.is_error
