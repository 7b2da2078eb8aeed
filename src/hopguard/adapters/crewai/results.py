"""Tells a tool's own result from the text that CrewAI makes of a failure.

The hook after a call can't tell them apart. But CrewAI asks a tool to format only a real result,
whether fresh or cached. So a call counts as failed unless we saw its result being formatted.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

from hopguard.adapters import PatchedCall
from hopguard.adapters.crewai.spec import ADAPTER, MCP_CALL, TOOL_FORMAT, patch_where_defined
from hopguard.adapters.crewai.state import where

# Not on the call's frame: older versions read the cache before any hook has run.
_RETURNED: ContextVar[tuple[Any, ...]] = ContextVar("hopguard.crewai.returned", default=())


def watch_results(executor: Any) -> None:
    for kind in set(map(type, [*(executor.tools or ()), *(executor.original_tools or ())])):
        patch_where_defined(kind, TOOL_FORMAT)
    # CrewAI loads mcp, which is slow, only when it needs it.
    if session := getattr(sys.modules.get("mcp"), "ClientSession", None):
        ADAPTER.patch_class(session, MCP_CALL)


def was_returned(result: Any) -> bool:
    """Whether the call that has just ended here really gave ``result``. Ask once for each call."""
    returned = _RETURNED.get()
    _RETURNED.set(())
    # Newer versions let a tool return a `ToolFailure`. Older ones have no such class to import.
    reported = any(kind.__name__ == "ToolFailure" for kind in type(result).__mro__)
    return not reported and any(one is result for one in returned)


def format_output(call: PatchedCall, _: object) -> Any:
    # Read by position: an app's own tool class may give the parameter any name.
    _RETURNED.set((*call.args[1:], *call.kwargs.values()))
    return call.proceed()


def run_remote_tool(call: PatchedCall, _: object) -> Any:
    """Count the call as failed until its server answers: even a lost connection returns text."""
    if (here := where()) and here.call and call.instance.original_tool_name in here.call.names:
        here.call.failed = True
    return call.proceed()


async def call_mcp_tool(call: PatchedCall, _: object) -> Any:
    result = await call.proceed()
    if (here := where()) and here.call and call["name"] in here.call.names:
        here.call.failed = bool(result.isError)
    return result
