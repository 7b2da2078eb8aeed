"""The gate on function tools, which MCP tools and agents used as tools also are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agent_framework import Content, FunctionInvocationContext, FunctionTool

from hopguard import ToolBlocked
from hopguard.adapters import hosted_tool_names
from hopguard.adapters.agent_framework._frames import Frame, current_frame, framework_span


async def invoke(original: Callable[..., Any], tool: FunctionTool, /, **call: Any) -> Any:
    """Tell the model why. The framework would tell it only that the function failed."""
    try:
        return await original(tool, **call)
    except ToolBlocked as error:
        if current_frame() is None or call.get("tool_call_id") is None:
            raise  # the app's own code made the call
        return [Content.from_text(str(error))]


async def invoke_function(
    original: Callable[..., Any], tool: FunctionTool, /, call_kwargs: Mapping[str, Any]
) -> Any:
    """Private: only here are the arguments final, past all middleware, and the span open."""
    caller = current_frame()
    if caller is None:
        return await original(tool, call_kwargs)
    visit = caller.in_control()
    arguments = {
        name: value
        for name, value in call_kwargs.items()
        if not isinstance(value, FunctionInvocationContext)
    }
    span = framework_span()
    call = await visit.agent.acall_tool(tool.name, arguments, schema=tool.parameters, span=span)
    frame = Frame(caller.watch, under=call, visit=visit)
    try:
        with call, frame.entered():
            return await original(tool, call_kwargs)
    finally:
        frame.ended = True


def ungated(tools: list[Any]) -> Iterator[str]:
    """Name the tools that the provider runs, or that the app runs after a pause."""
    for tool in tools:
        if isinstance(tool, FunctionTool):
            if tool.declaration_only:
                yield tool.name
            continue
        spec = tool if isinstance(tool, Mapping) else getattr(tool, "__dict__", {})
        yield from hosted_tool_names(spec) or [type(tool).__name__]
