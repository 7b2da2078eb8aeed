"""Opens a `Run` around an ``Agent.kickoff`` with no crew: in a Flow, or under a default guard."""

from __future__ import annotations

from typing import Any

from crewai.lite_agent_output import LiteAgentOutput
from crewai.utilities.agent_utils import is_inside_event_loop

from hopguard.adapters import PatchedCall, cannot_guard, user_turns
from hopguard.adapters.crewai.state import (
    FRAMES,
    JUDGING,
    CrewFrame,
    CrewRunState,
    guard_outside_crews,
    new_state,
)


def kickoff(call: PatchedCall) -> Any:
    # In an event loop, it only returns `kickoff_async(...)`.
    state = None if is_inside_event_loop() else _prepare(call)
    return call.proceed() if state is None else state.run.call(_run, call, state)


def kickoff_async(call: PatchedCall) -> Any:
    state = _prepare(call)
    return call.proceed() if state is None else state.run.call(_arun, call, state)


def refuse_lite_agent(call: PatchedCall) -> Any:
    if (guard := guard_outside_crews()) is not None:
        cannot_guard(
            guard,
            f"The agent {call.instance.role!r} is a LiteAgent, which hopguard can't follow. Make "
            "it a crewai.Agent, which has the same kickoff method.",
        )
    return call.proceed()


def _prepare(call: PatchedCall) -> CrewRunState | None:
    """Prepare a run, except in a crew or a guardrail, where the agent's executor decides."""
    guard = guard_outside_crews()
    if guard is None or JUDGING.get() is guard:
        return None
    *earlier, message = user_turns(call["messages"]) or [""]
    state = new_state(guard, None, [message], earlier, message)
    state.run.can_answer(call.get("response_format") is None)
    return state


def _run(call: PatchedCall, state: CrewRunState) -> Any:
    try:
        with state.running(), FRAMES.at(CrewFrame(state)):
            return call.proceed()
    except Exception as error:
        if (text := state.run.last_answer(error)) is None:
            raise
        return LiteAgentOutput(raw=text, agent_role=call.instance.role)


async def _arun(call: PatchedCall, state: CrewRunState) -> Any:
    try:
        with state.running(), FRAMES.at(CrewFrame(state)):
            return await call.proceed()
    except Exception as error:
        if (text := state.run.last_answer(error)) is None:
            raise
        return LiteAgentOutput(raw=text, agent_role=call.instance.role)
