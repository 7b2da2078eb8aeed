"""The gate on tools, and the check on delegations, in CrewAI's two tool hooks."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from inspect import getattr_static
from typing import Any

from crewai.hooks import HookAborted, InterceptionPoint
from crewai.hooks.dispatch import get_scoped_hooks, scoped_hooks
from crewai.tools.agent_tools.ask_question_tool import AskQuestionTool
from crewai.tools.agent_tools.delegate_work_tool import DelegateWorkTool
from crewai.tools.base_tool import BaseTool, Tool

from hopguard import Violation
from hopguard.adapters import PatchedCall, result_for, validated
from hopguard.adapters.crewai.results import was_returned
from hopguard.adapters.crewai.slips import count_slip
from hopguard.adapters.crewai.state import (
    FRAMES,
    CrewAgentState,
    CrewDelegation,
    CrewFrame,
    CrewRunState,
    CrewToolCall,
    is_correction,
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


def unless_corrected(call: PatchedCall, _: object) -> Any:
    """Keep a correction from becoming the user's answer under ``result_as_answer``."""
    outcome, here = call.proceed(), where()
    if here and here.seat and outcome["result"] in here.seat.corrections:
        return {**outcome, "original_tool": None}
    return outcome


def _before(context: Any) -> None:
    here = where()
    if here is None or (seat := here.seat) is None:
        return
    call = CrewToolCall(context.tool_input, here.state.run.cache_scope())
    with here.state.aborting():
        tool = getattr(getattr(context.tool, "func", None), "__self__", None)
        try:
            if isinstance(tool, (DelegateWorkTool, AskQuestionTool)):
                _delegate(here.state, seat, context.tool_name, tool, call)
            else:
                _gate(here.state, seat, context, tool, call)
        except Violation as error:
            if is_correction(error):
                seat.corrections.add(result_for(error))
            elif error.outcome != "blocked":
                raise
            call.refusal = result_for(error)
    if call.refusal is not None:
        call.ending.enter_context(FRAMES.at(replace(here, call=call)))
        raise HookAborted("A rule forbids this call.", source="hopguard")


def _after(context: Any) -> str | None:
    frame, returned = FRAMES.get(), was_returned(context.raw_tool_result)
    if not isinstance(frame, CrewFrame):
        return None
    if (call := frame.call) is None or call.arguments is not context.tool_input:
        # One of the app's hooks blocked the call before ours saw it, or ours stopped the crew.
        seat = frame.seat if where() else None
        return count_slip(seat, context.tool_name, context.tool_input) if seat else None
    if frame.tool is not None:
        frame.tool.failed = call.failed or not returned
    call.ending.close()
    return call.refusal


def _gate(
    state: CrewRunState, seat: CrewAgentState, context: Any, tool: Any, call: CrewToolCall
) -> None:
    model = getattr(context.tool, "args_schema", None)
    name, aliases = context.tool_name, _aliases(context, tool)
    call.names = (name, *aliases)
    cleared = seat.handle.call_tool(
        name, call.arguments, schema=model and partial(_schema, model, tool), aliases=aliases
    )
    call.ending.enter_context(cleared)
    call.ending.enter_context(FRAMES.at(CrewFrame(state, seat, call, tool=cleared)))


def _schema(model: Any, tool: Any) -> dict[str, Any]:
    """Return the schema, marked as validated if CrewAI's ``run`` will convert the arguments."""
    schema: dict[str, Any] = model.model_json_schema()
    converts = model.model_fields and all(
        getattr_static(tool, name, None) in [getattr_static(own, name) for own in (BaseTool, Tool)]
        for name in ("run", "_validate_kwargs")
    )
    return validated(schema) if converts else schema


def _aliases(context: Any, tool: Any) -> tuple[str, ...]:
    """Return a tool's other names. The model sees snake_case, with a prefix for an MCP server."""
    names = (
        getattr(context.tool, "name", None),
        getattr(tool, "original_tool_name", None),
        getattr(getattr(tool, "func", None), "__name__", None),
    )
    return tuple(name for name in names if name and name != context.tool_name)


def _delegate(
    state: CrewRunState, seat: CrewAgentState, name: str, tool: Any, call: CrewToolCall
) -> None:
    """Start the coworker's turn now, so that a repeat counts even if CrewAI answers it itself."""
    given = call.arguments if isinstance(call.arguments, dict) else {}
    asks = "question" if isinstance(tool, AskQuestionTool) else "task"
    coworker, task, context = given.get("coworker"), given.get(asks), given.get("context")
    if not (isinstance(coworker, str) and isinstance(task, str) and isinstance(context, str)):
        seat.handle.failed_call(name, call.arguments)
        _left_to_crewai(state, seat, call)  # which tells the model what is missing
        return
    # Private, but it is how the tool itself will read the name.
    wanted = tool.sanitize_agent_name(tool._get_coworker(coworker))

    def among(agents: Any) -> Any:
        return next((a for a in agents if tool.sanitize_agent_name(a.role) == wanted), None)

    reachable = [name_of(offered) for offered in tool.agents]
    if (agent := among(tool.agents)) is None:
        refuse = partial(seat.handle.hand_off, reachable=reachable, task=task, picked=True)
        if (known := among([seat.agent, *state.agents])) is None:
            refuse(coworker or "(nobody)")
        elif known is seat.agent and state.run.can_correct:
            refuse(seat.handle.name)
        else:  # CrewAI itself refuses an agent that exists, but isn't on offer for this task
            seat.handle.failed_call(name, call.arguments)
        _left_to_crewai(state, seat, call)
        return
    said = (name_of(agent), task, context)
    same = seat.said.setdefault(said, CrewDelegation())
    with same.lock:
        handle = state.run.start_agent(
            name_of(agent),
            under=seat.handle,
            task=task,
            said=None if same.counted else said,
            picked=True,
            receivers=reachable,
        )
        same.counted = True
    delegate = CrewAgentState(agent, handle)
    call.ending.callback(lambda: handle.end(delegate.error))
    call.ending.enter_context(FRAMES.at(CrewFrame(state, seat, call, delegate=delegate)))


def _left_to_crewai(state: CrewRunState, seat: CrewAgentState, call: CrewToolCall) -> None:
    """Let `_after` know that this call has been counted."""
    call.ending.enter_context(FRAMES.at(CrewFrame(state, seat, call)))
