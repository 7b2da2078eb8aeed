"""The gate. It stands in for the tool, so it runs after all middleware, in Strands' own span."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from typing import Any

import wrapt
from opentelemetry.trace import Span, get_current_span
from strands.middleware import ExecuteToolContext, ToolResultEvent, TypedEvent
from strands.multiagent import Swarm
from strands.tools.decorator import DecoratedFunctionTool

from hopguard import Violation
from hopguard.adapters import AgentRun, ToolRun, arelay, result_for, validated
from hopguard.adapters.strands.runs import new_visit, within
from hopguard.adapters.strands.visits import FRAMES, StrandsCall, StrandsVisit, current_visit

_PREFIXES = ("transfer_to_", "handoff_to_")


class StrandsGatedTool(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, tool: Any, visit: StrandsVisit) -> None:
        super().__init__(tool.__wrapped__ if isinstance(tool, StrandsGatedTool) else tool)
        self._self_gate = functools.partial(_gated, visit, get_current_span(), self.__wrapped__)

    @property
    def stream(self) -> Any:
        """The gated stream, with the tool's signature: Strands reads it to see what to pass."""
        return functools.wraps(self.__wrapped__.stream)(self._self_gate)


def guard_tool(context: ExecuteToolContext, proceed: Any) -> Any:
    if context.tool is not None and context.tool.tool_type == "structured_output":
        return proceed(context)  # it is the agent's answer, and no action
    if (visit := current_visit(context.agent)) and visit.agent and visit.run.is_current():
        return _call(visit, context, proceed)
    if visit := new_visit(context.agent, None, has_words=False):
        return within(visit, _direct_call, visit, context, proceed)
    return proceed(context)


async def _direct_call(visit: StrandsVisit, context: Any, proceed: Any) -> AsyncIterator[Any]:
    visit.streams = True
    await visit.start(None)
    try:
        async for event in arelay(_call(visit, context, proceed), step=lambda: FRAMES.at(visit)):
            yield event
    finally:
        visit.finish()


def _call(visit: StrandsVisit, context: Any, proceed: Any) -> Any:
    if context.tool is None:
        return proceed(context)
    visit.ungated.pop(context.tool_use["toolUseId"], None)
    return proceed(context.replace(tool=StrandsGatedTool(context.tool, visit)))


def report_failures(visit: StrandsVisit, agent: AgentRun, results: Any) -> None:
    """Report the calls that never came to the gate: made up, malformed or cancelled by a hook."""
    for result in (block["toolResult"] for block in results["content"]):
        if result["status"] == "error" and (use := visit.ungated.pop(result["toolUseId"], None)):
            names = None if use["name"] in visit.app.tool_names else visit.receivers()
            try:
                agent.failed_call(use["name"], use["input"], receivers=names, prefixes=_PREFIXES)
            except Violation as refusal:
                result["content"] = [{"text": result_for(refusal)}]


async def _gated(
    visit: StrandsVisit, above: Span, tool: Any, use: Any, /, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    span = None if get_current_span() is above else get_current_span()  # a direct call has none
    try:
        call = StrandsCall(visit, tool.tool_name, await _admit(visit, tool, use, span))
    except Violation as refusal:
        yield _refused(use, refusal)
        return

    @contextmanager
    def step() -> Iterator[None]:
        # An agent's own stream keeps its spans and its baggage current from step to step.
        inside = call.tool.inside() if call.tool and tool.tool_type != "agent" else nullcontext()
        with inside, FRAMES.at(call):
            yield

    event: Any = None
    try:
        async with aclosing(arelay(tool.stream(use, *args, **kwargs), step=step)) as events:
            async for event in events:
                # Strands reads no further than a result or a pause.
                if isinstance(event, TypedEvent) and "tool_interrupt_event" in event:
                    _end(call, paused=True)
                elif isinstance(event, ToolResultEvent):
                    _end(call, event.tool_result, event.exception)
                    found = call.refusal or visit.run.stopped
                    if found and event.tool_result["status"] == "error":
                        event = _refused(use, found)
                yield event
    except BaseException as error:
        _end(call, None, error)
        raise
    _end(call, event)  # a tool that is no part of Strands may end with a bare result


async def _admit(visit: StrandsVisit, tool: Any, use: Any, span: Span | None) -> ToolRun | None:
    name, arguments, agent, team = tool.tool_name, use["input"], visit.agent, visit.team
    assert agent is not None
    if name == "handoff_to_agent" and team and isinstance(team.app, Swarm):
        _check_handoff(agent, team, arguments)
        return None
    if tool.tool_type == "agent" and getattr(tool, "delegate", False):
        return None  # a handoff, which is checked as its receiver starts
    schema = tool.tool_spec["inputSchema"].get("json")
    aliases = {use["name"], getattr(getattr(tool, "mcp_tool", None), "name", name)} - {name}
    return await agent.acall_tool(
        name,
        arguments,
        schema=validated(schema) if schema and isinstance(tool, DecoratedFunctionTool) else schema,
        aliases=tuple(sorted(aliases)),
        span=span,
    )


def _check_handoff(agent: AgentRun, team: StrandsVisit, given: Any) -> None:
    """Check a Swarm handoff now, and count it when its receiver starts.

    A Swarm makes only the last handoff that an agent asks for.
    """
    fields = given if isinstance(given, dict) else {}
    receiver, task, context = (fields.get(key) for key in ("agent_name", "message", "context"))
    valid = receiver and isinstance(receiver, str) and isinstance(task, str)
    valid = valid and isinstance(context, dict | None)
    if team.asked or not valid:
        agent.failed_call("handoff_to_agent", given)
    if valid:
        asked: Any = {"task": task, "context": context}
        # A Swarm lets an agent hand off to itself, so refuse that only if it can be corrected.
        reachable = [n for n in team.app.nodes if n != agent.name or not agent.run.can_correct]
        if receiver not in reachable:
            return agent.hand_off(str(receiver), reachable=reachable, picked=True, **asked)
        agent.check_hand_off(str(receiver), reachable=reachable, **asked)
        team.asked = asked


def _end(
    call: StrandsCall, result: Any = None, error: BaseException | None = None, paused: bool = False
) -> None:
    if tool := call.tool:
        tool.paused = paused
        tool.failed = not (isinstance(result, dict) and result.get("status") == "success")
        tool.end(error)


def _refused(use: Any, violation: Violation) -> ToolResultEvent:
    content: Any = [{"text": result_for(violation)}]
    return ToolResultEvent({"toolUseId": use["toolUseId"], "status": "error", "content": content})
