"""Opens a `Run` around each way to start a crew, and keeps a crew's copies guarded."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from crewai import Agent, Crew
from crewai.agent.core import AgentExecutor  # type: ignore[attr-defined]  # its own module has moved
from crewai.flow import HumanFeedbackPending
from crewai.state.checkpoint_config import apply_checkpoint

from hopguard import ConfigurationError, Guard
from hopguard.adapters import (
    PatchedCall,
    arelay,
    cannot_guard,
    copy_marks,
    declare_control_flow,
    mark,
    relay,
    user_turns,
)
from hopguard.adapters.crewai.answers import aanswering, answering, ends_in_text, last_output
from hopguard.adapters.crewai.descriptions import CHAT_HISTORY, description_of, note_description
from hopguard.adapters.crewai.flows import attach_flow, is_flow
from hopguard.adapters.crewai.spec import ADAPTER
from hopguard.adapters.crewai.state import (
    FRAMES,
    CrewBatch,
    CrewFrame,
    CrewRunState,
    FlowFrame,
    FlowLine,
    guard_of,
    new_state,
    where,
)

declare_control_flow(HumanFeedbackPending)  # which pauses the Flow around a crew


def attach(app: Any, guard: Guard) -> Any:
    """Guard a crew, a Flow or a Flow's class in place, and return it."""
    if is_flow(app):
        attach_flow(app, guard)
    elif isinstance(app, Crew):
        _check_agents(app, guard)
        mark(app, guard, what="This Crew")
    else:
        what = f"the class {app.__name__}" if isinstance(app, type) else type(app).__name__
        raise ConfigurationError(
            f"For CrewAI, instrument a Crew or a Flow, not {what}: "
            "crew = hopguard.instrument(crew, guard)."
        )
    return app


def _check_agents(crew: Any, guard: Guard) -> None:
    for agent in (*crew.agents, crew.manager_agent, *(task.agent for task in crew.tasks)):
        if agent is None:
            continue
        if not isinstance(agent, Agent):
            cannot_guard(
                guard,
                f"The agent {agent.role!r} is a {type(agent).__name__}, which calls its model and "
                "tools outside CrewAI, where hopguard can't see them. Make it a crewai.Agent.",
            )
            continue
        made = agent.agent_executor
        executor: type = agent.executor_class if made is None else type(made)
        if not issubclass(executor, AgentExecutor):
            cannot_guard(
                guard,
                f"The agent {agent.role!r} runs on a {executor.__name__}, which hopguard can't "
                "follow. Leave its executor_class at the default.",
            )


def copy(call: PatchedCall) -> Any:
    duplicate = call.proceed()
    copy_marks(call.instance, duplicate)
    return duplicate


def kickoff_for_each(call: PatchedCall) -> Any:
    if isinstance(frame := FRAMES.get(), FlowFrame):
        frame = replace(frame, follows=FlowLine(frame.follows.last))
    else:
        frame = where() or CrewBatch()
    with FRAMES.at(frame):
        return call.proceed()


# Not `async def` for any method: a coroutine belongs to the request in which it was called.
def _kick_off(method: str, call: PatchedCall) -> Any:
    crew, here = call.instance, where()
    guard = guard_of(crew)
    # `kickoff_async` and streams call `kickoff` in their turn.
    if guard is None or (here and here.state.crew is crew and not here.state.started):
        return call.proceed()
    restored = None if method == "replay" else apply_checkpoint(crew, call.get("from_checkpoint"))
    if restored is not None:  # start it as CrewAI would, but guarded
        copy_marks(crew, restored)
        call.original, call.args = getattr(type(restored), method), (restored, *call.args[1:])
        return call.proceed(from_checkpoint=None)
    _check_agents(crew, guard)
    for task in crew.tasks:
        note_description(task, description_of(task))
    inputs = _inputs(method, call)
    texts = [value for value in inputs.values() if isinstance(value, str)]
    state = new_state(guard, crew, texts, _earlier(inputs))
    run = state.run
    run.can_answer(ends_in_text(crew))
    streams = crew.stream and method != "replay"
    if method in ("kickoff_async", "akickoff"):
        return _astream(call, state) if streams else run.call(_arun, call, state)
    return _stream(call, state) if streams else run.call(_run, call, state)


kickoff = partial(_kick_off, "kickoff")
kickoff_async = partial(_kick_off, "kickoff_async")
akickoff = partial(_kick_off, "akickoff")
replay = partial(_kick_off, "replay")


def _run(call: PatchedCall, state: CrewRunState) -> Any:
    try:
        with state.running(), FRAMES.at(CrewFrame(state)):
            return call.proceed()
    except Exception as error:
        if (output := last_output(state, error)) is None:
            raise
        return output


async def _arun(call: PatchedCall, state: CrewRunState) -> Any:
    try:
        with state.running(), FRAMES.at(CrewFrame(state)):
            return await call.proceed()
    except Exception as error:
        if (output := last_output(state, error)) is None:
            raise
        return output


def _stream(call: PatchedCall, state: CrewRunState) -> Any:
    """A stream starts its crew when it is first read, and has no public hook on that or its end."""
    inside = partial(FRAMES.at, CrewFrame(state))
    with inside():
        output = call.proceed()
    ADAPTER.require(output, "_sync_iterator")
    chunks = relay(output._sync_iterator, step=inside, whole=state.running())
    output._sync_iterator = state.run.stream(partial(answering, state, output, chunks))
    return output


async def _astream(call: PatchedCall, state: CrewRunState) -> Any:
    inside = partial(FRAMES.at, CrewFrame(state))
    with inside():
        output = await call.proceed()
    ADAPTER.require(output, "_async_iterator")
    chunks = arelay(output._async_iterator, step=inside, whole=state.running())
    output._async_iterator = state.run.astream(partial(aanswering, state, output, chunks))
    return output


def _inputs(method: str, call: PatchedCall) -> Mapping[str, Any]:
    """Return the inputs, by position if an app's own wrapper hides the parameter's name."""
    at = 2 if method == "replay" else 1
    inputs = call.get("inputs", call.args[at] if at < len(call.args) else None)
    return inputs if isinstance(inputs, Mapping) else {}


def _earlier(inputs: Mapping[str, Any]) -> list[str]:
    """The user's turns in the conversation that the crew is given."""
    if history := inputs.get(CHAT_HISTORY):
        with suppress(ValueError):  # CrewAI reports it, unless a callback converts it first
            return user_turns(json.loads(str(history)))
    return []
