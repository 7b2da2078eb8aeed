"""The gate on function tools, which MCP tools and agents used as tools also are."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from agent_framework import Content, FunctionInvocationContext, MiddlewareTermination
from agent_framework.exceptions import UserInputRequiredException

from hopguard import Violation
from hopguard.adapters import PatchedCall, declare_control_flow, holding, result_for
from hopguard.adapters.agent_framework.frames import AgentFrameworkFrame, framework_span

_CALL_ID: ContextVar[str | None] = ContextVar("hopguard_agent_framework_call_id", default=None)

declare_control_flow(UserInputRequiredException, MiddlewareTermination)


async def explain_refusal(call: PatchedCall, frame: AgentFrameworkFrame) -> Any:
    try:
        with holding(_CALL_ID, call["tool_call_id"]):
            return await call.proceed()
    except Violation as error:
        if call["tool_call_id"] is None:
            raise  # the app's own code made the call
        # We can't end the turn of a model that a tool calls, so raise: only errors end its loop.
        ends_agent = error is frame.state.run.stopped and frame.own_visit is not None
        if not (ends_agent or error.outcome in ("blocked", "corrected")):
            raise
        return [Content.from_text(result_for(error))]


async def gate(call: PatchedCall, caller: AgentFrameworkFrame) -> Any:
    tool, visit = call.instance, caller.in_control()
    arguments = {
        name: value
        for name, value in call["call_kwargs"].items()
        if not isinstance(value, FunctionInvocationContext)
    }
    if (call_id := _CALL_ID.get()) is not None:
        visit.gated.add(call_id)
    span = framework_span()
    cleared = await visit.agent.acall_tool(tool.name, arguments, schema=tool.parameters, span=span)
    frame = AgentFrameworkFrame(caller.state, under=cleared, visit=visit)
    try:
        with cleared, frame.entered():
            try:
                return await call.proceed()
            except (UserInputRequiredException, MiddlewareTermination):
                cleared.failed = True  # it has not done its work
                raise
    finally:
        frame.ended = True
