"""The gate on tools, and the check on delegations, in CrewAI's two tool hooks."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from crewai.hooks import HookAborted, InterceptionPoint
from crewai.hooks.dispatch import get_scoped_hooks, scoped_hooks
from crewai.tools.agent_tools.ask_question_tool import AskQuestionTool
from crewai.tools.agent_tools.delegate_work_tool import DelegateWorkTool

from hopguard import ToolBlocked
from hopguard.adapters.crewai.state import (
    FRAMES,
    CrewAgentState,
    CrewFrame,
    CrewRunState,
    CrewToolCall,
    name_of,
    where,
)


def gating() -> AbstractContextManager[Any]:
    """Put our hooks after the app's own, so that a rule sees the arguments that they leave."""
    ours = {InterceptionPoint.PRE_TOOL_CALL: _before, InterceptionPoint.POST_TOOL_CALL: _after}
    hooks = {point: get_scoped_hooks(point) for point in InterceptionPoint}
    for point, hook in ours.items():
        hooks[point] = [*(theirs for theirs in hooks[point] if theirs is not hook), hook]
    return scoped_hooks(hooks)


def _before(context: Any) -> None:
    here = where()
    if here is None or (seat := here.seat) is None:
        return
    call = CrewToolCall(context.tool_input, here.state.run.cache_scope())
    with here.state.aborting():
        tool = getattr(getattr(context.tool, "func", None), "__self__", None)
        if isinstance(tool, (DelegateWorkTool, AskQuestionTool)):
            _delegate(here.state, seat, tool, call)
        else:
            _gate(here.state, seat, context, tool, call)
    if call.refusal is not None:
        call.ending.enter_context(FRAMES.at(replace(here, call=call)))
        raise HookAborted("A rule forbids this call.", source="hopguard")


def _after(context: Any) -> str | None:
    frame = FRAMES.get()
    call = frame.call if isinstance(frame, CrewFrame) else None
    if call is None or call.arguments is not context.tool_input:
        return None  # one of the app's hooks blocked the call before ours saw it
    call.ending.close()
    return call.refusal


def _gate(
    state: CrewRunState, seat: CrewAgentState, context: Any, tool: Any, call: CrewToolCall
) -> None:
    model = getattr(context.tool, "args_schema", None)
    try:
        cleared = seat.handle.call_tool(
            context.tool_name,
            call.arguments,
            schema=model and model.model_json_schema,
            aliases=_aliases(context, tool),
        )
    except ToolBlocked as error:
        call.refusal = str(error)
    else:
        call.ending.enter_context(cleared)
        call.ending.enter_context(FRAMES.at(CrewFrame(state, seat, call, tool=cleared)))


def _aliases(context: Any, tool: Any) -> tuple[str, ...]:
    """CrewAI shows the model a snake_case name, prefixed with its server's for an MCP tool."""
    names = (
        getattr(context.tool, "name", None),
        getattr(tool, "original_tool_name", None),
        getattr(getattr(tool, "func", None), "__name__", None),
    )
    return tuple(name for name in names if name and name != context.tool_name)


def _delegate(state: CrewRunState, seat: CrewAgentState, tool: Any, call: CrewToolCall) -> None:
    """Start the coworker now: CrewAI may answer a repeat itself, and the model then asks again."""
    given = call.arguments if isinstance(call.arguments, dict) else {}
    asks = "question" if isinstance(tool, AskQuestionTool) else "task"
    coworker, task, context = given.get("coworker"), given.get(asks), given.get("context")
    if not (isinstance(coworker, str) and isinstance(task, str) and isinstance(context, str)):
        return  # CrewAI tells the model what is missing
    # Private, but it is how the tool itself will read the name.
    wanted = tool.sanitize_agent_name(tool._get_coworker(coworker))

    def among(agents: Any) -> Any:
        return next((a for a in agents if tool.sanitize_agent_name(a.role) == wanted), None)

    if (agent := among(tool.agents)) is None:
        # One that exists, but isn't on offer for this task, is for CrewAI to turn down.
        if among([seat.agent, *state.agents]) is None:
            reachable = [name_of(offered) for offered in tool.agents]
            seat.handle.hand_off(coworker or "(nobody)", reachable=reachable, task=task)
        return
    said = (name_of(agent), task, context)
    side_by_side = said in seat.said
    seat.said.add(said)
    handle = state.run.start_agent(
        name_of(agent), under=seat.handle, task=task, said=None if side_by_side else said
    )
    delegate = CrewAgentState(agent, handle)
    call.ending.callback(lambda: handle.end(delegate.error))
    call.ending.enter_context(FRAMES.at(CrewFrame(state, seat, call, delegate=delegate)))
