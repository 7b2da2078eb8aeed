"""A FastMCP server: the door is around its ``call_tool``, and the gate is its last middleware.

Middleware can't be the door: a cache that the app adds ahead of it would keep one caller's reply
for the next.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from fastmcp import FastMCP
from fastmcp.exceptions import DisabledError, FastMCPError, NotFoundError, ToolError
from fastmcp.server.dependencies import FastMCPRequestContext, fastmcp_request_ctx
from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext
from fastmcp.server.middleware.caching import ResponseCachingMiddleware
from fastmcp.server.providers.addressing import parse_hashed_backend_name
from fastmcp.server.providers.fastmcp_provider import FastMCPProviderTool
from fastmcp.server.server import _message_version  # middleware is told a version only in `_meta`
from fastmcp.tools import FunctionTool, Tool, ToolResult
from fastmcp.tools.base import InputRequiredToolResult
from fastmcp.tools.tool_transform import TransformedTool
from fastmcp.utilities.versions import VersionSpec

from hopguard import Guard
from hopguard._remote import calls
from hopguard.adapters import holding, require_same_guard, validated, warn_once
from hopguard.adapters.mcp.doors import VISIT, McpDoor
from hopguard.adapters.mcp.gates import McpGate, ServedTool, decorated_names
from hopguard.adapters.mcp.messages import envelope_in

Proceed = Callable[[], Awaitable[Any]]


class _Admitted(NamedTuple):
    """A client's call that has passed a door. It may go on to other tools and servers."""

    context: FastMCPRequestContext
    guard: Guard
    had_envelope: bool


_ADMITTED: ContextVar[_Admitted | None] = ContextVar("hopguard.mcp.admitted", default=None)


def attach(
    server: FastMCP, guard: Guard, *, require_envelope: bool = False, max_age: float = 300
) -> FastMCP:
    guarded = _GuardedFastMcp(server, guard, McpDoor(server, guard, require_envelope, max_age))
    vars(server)["call_tool"] = guarded.call_tool
    server.add_middleware(guarded)
    return server


class _GuardedFastMcp(Middleware):
    def __init__(self, server: FastMCP, guard: Guard, door: McpDoor) -> None:
        self._server = server
        self._guard = guard
        self._door = door
        self._gate = McpGate(door.config, ToolError, _succeeded)
        self._call_tool = server.call_tool

    async def call_tool(
        self, name: str, arguments: dict[str, Any] | None = None, **options: Any
    ) -> Any:
        proceed = functools.partial(self._call_tool, name, arguments, **options)
        if not options.get("run_middleware", True):
            # Every call ends here, even one that an extension has changed since the gate.
            tool = await _describe(self._server, name, arguments, options.get("version"))
            return await self._gate.run(self._server, tool, proceed)
        layers = self._server.middleware
        if layers[-1:] != [self]:  # the app has added more, which may change the arguments
            layers[:] = [*(layer for layer in layers if layer is not self), self]
        for layer in layers:
            if isinstance(layer, ResponseCachingMiddleware) and "on_call_tool" not in vars(layer):
                vars(layer)["on_call_tool"] = functools.partial(_past_cache, layer.on_call_tool)
        return await self._admit(name, proceed)

    async def on_call_tool(
        self, context: MiddlewareContext[Any], call_next: CallNext[Any, Any]
    ) -> Any:
        """Gate a call before an extension can take it away, to run as a background task."""
        call = context.message
        version = _message_version(call.meta, None)
        # A copy, so that the next stage can tell whether an extension has changed them in place.
        tool = await _describe(self._server, call.name, copy.deepcopy(call.arguments), version)
        return await self._gate.run(self, tool, lambda: call_next(context))

    async def _admit(self, name: str, proceed: Proceed) -> Any:
        context, admitted = fastmcp_request_ctx.get(), _ADMITTED.get()
        if context is None:
            return await proceed()  # the app's own call
        if admitted is not None and admitted.context is context:
            require_same_guard("The server that passed this call on", admitted.guard, self._guard)
            if admitted.had_envelope:
                return await proceed()
        if (envelope := envelope_in(context.meta)) is not None:
            # Taken out, or a proxy would send it to its backend.
            meta = {k: v for k, v in (context.meta or {}).items() if k != calls.ENVELOPE}
            context = dataclasses.replace(context, meta=meta)
            proceed = functools.partial(_as_result, name, proceed)
        admitted = _Admitted(context, self._guard, envelope is not None)
        with holding(fastmcp_request_ctx, context), holding(_ADMITTED, admitted):
            result, error, ours = await self._door.serve(envelope, proceed)
        if error is not None:
            return ToolResult(error, meta=ours, is_error=True)
        if ours and not isinstance(result, ToolResult):
            warn_once(
                self._guard,
                f"an extension has taken over a call of {name!r}, as for a background task. The "
                "call was gated, but its caller's constraints and limits don't follow work that "
                "runs later. Don't make a task of a tool that runs an agent.",
            )
        return _with_meta(result, ours) if ours else result


async def _past_cache(cached: Any, context: MiddlewareContext[Any], call_next: Any) -> Any:
    """Bypass the cache for a call that has an envelope.

    A cache's key holds neither the envelope's constraints nor its user's words.
    """
    return await (call_next(context) if VISIT.get() else cached(context, call_next))


async def _as_result(name: str, proceed: Proceed) -> Any:
    """Make an error result as FastMCP would, but while a reply can still be put on it."""
    try:
        return await proceed()
    except (DisabledError, NotFoundError):
        return ToolResult(f"Unknown tool: {name!r}", is_error=True)
    except FastMCPError as error:
        return ToolResult(str(error), is_error=True)


def _with_meta(result: Any, ours: dict[str, str]) -> Any:
    """Return a copy with our keys added: a tool or a cache may share one result among callers."""
    if isinstance(result, InputRequiredToolResult):
        return InputRequiredToolResult(_with_meta(result.input_required, ours))
    return result.model_copy(update={"meta": {**(getattr(result, "meta", None) or {}), **ours}})


async def _describe(
    server: FastMCP, name: str, arguments: dict[str, Any] | None, version: VersionSpec | None
) -> ServedTool:
    tool = await server.get_tool(name, version=version)
    if tool is None and (hashed := parse_hashed_backend_name(name)):
        tool = await server.get_tool_by_hash(*hashed, version=version)
    if tool is None:
        return ServedTool((name,), arguments or {}, None)
    lineage = await _lineage(tool)
    names = (
        name,
        *(one.name for one in lineage),
        *decorated_names(getattr(lineage[-1], "fn", None)),
    )
    converts = isinstance(lineage[-1], FunctionTool)
    schema = validated(tool.parameters) if converts else tool.parameters
    return ServedTool(names, arguments or {}, schema)


async def _lineage(tool: Tool) -> list[Tool]:
    """Return a tool and the tools that it wraps. A rule on any of them applies to this call."""
    inner: Tool | None = None
    if isinstance(tool, TransformedTool):
        inner = tool.parent_tool
    elif isinstance(tool, FastMCPProviderTool):  # nothing public leads to the mounted server
        version = VersionSpec(eq=tool.version) if tool.version else None
        inner = await tool._server.get_tool(tool._original_name, version=version)
    return [tool, *(await _lineage(inner) if inner else ())]


def _succeeded(result: Any) -> bool:
    is_final = isinstance(result, ToolResult) and not isinstance(result, InputRequiredToolResult)
    return is_final and not result.is_error
