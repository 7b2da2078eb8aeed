"""Reports each agent's start and end, from the executor that every way of running one uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crewai.events import AgentExecutionErrorEvent, crewai_event_bus
from crewai.hooks import HookAborted
from crewai.utilities.agent_utils import is_inside_event_loop

from hopguard.adapters import AgentRun, PatchedCall, Run
from hopguard.adapters.crewai.caches import watch_cache
from hopguard.adapters.crewai.descriptions import description_of
from hopguard.adapters.crewai.models import watch_model
from hopguard.adapters.crewai.results import watch_results
from hopguard.adapters.crewai.slips import watch_arguments
from hopguard.adapters.crewai.state import (
    FRAMES,
    CrewAgentState,
    CrewFrame,
    CrewRunState,
    is_correction,
    name_of,
    where,
)
from hopguard.adapters.crewai.tools import gating


def report_abort(call: PatchedCall, _: object) -> Any:
    """CrewAI leaves an aborted agent's event open, and fails once a thread has 100 of those."""
    agent, error = call.instance, call["e"]
    if is_correction(error) or (isinstance(error, HookAborted) and error.source == "hopguard"):
        event = AgentExecutionErrorEvent(agent=agent, task=call["task"], error=str(error))
        crewai_event_bus.emit(agent, event)
        raise error  # older versions would try the task again
    return call.proceed()


def invoke(call: PatchedCall, _: object) -> Any:
    here, executor = where(), call.instance
    # In an event loop, `invoke` only returns `invoke_async(...)`.
    if here is None or is_inside_event_loop() or _is_helper(here, executor):
        return call.proceed()

    def act(here: CrewFrame) -> Any:
        with here.state.aborting():
            seat = _waiting(here, executor) or CrewAgentState(
                executor.agent, here.state.run.start_agent(**_how(here, executor, call["inputs"]))
            )
        with _acting(here, seat, executor):
            result = call.proceed()
        return _answered(seat, result)

    def act_alone(state: CrewRunState) -> Any:
        with state.running():
            return act(CrewFrame(state))

    own = _own_run(here)
    return act(here) if own is None else own.run.call(act_alone, own)


def invoke_async(call: PatchedCall, _: object) -> Any:
    here, executor = where(), call.instance
    if here is None or _is_helper(here, executor):
        return call.proceed()

    async def act(here: CrewFrame) -> Any:
        with here.state.aborting():
            seat = _waiting(here, executor) or CrewAgentState(
                executor.agent,
                await here.state.run.astart_agent(**_how(here, executor, call["inputs"])),
            )
        with _acting(here, seat, executor):
            result = await call.proceed()
        return _answered(seat, result)

    async def act_alone(state: CrewRunState) -> Any:
        with state.running():
            return await act(CrewFrame(state))

    own = _own_run(here)
    return act(here) if own is None else own.run.call(act_alone, own)


def _answered(seat: CrewAgentState, result: Any) -> Any:
    if isinstance(text := result.get("output"), str):
        seat.handle.answered(text)
    return result


def _own_run(here: CrewFrame) -> CrewRunState | None:
    """If a tool has opened a request, an agent that it kicks off belongs to that request."""
    state = here.state
    if here.tool is None or state.over or state.run.is_current():
        return None
    return CrewRunState(Run(state.run.guard, ""))


def _is_helper(here: CrewFrame, executor: Any) -> bool:
    """CrewAI's planner and guardrails are agents with no tools, and nobody hands them control."""
    called = here.seat or here.tool
    is_step = any(task is executor.task for task in here.state.tasks)
    return not (called or is_step or executor.tools)


def _waiting(here: CrewFrame, executor: Any) -> CrewAgentState | None:
    return here.delegate if here.delegate and here.delegate.agent is executor.agent else None


def _how(here: CrewFrame, executor: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `start_agent`."""
    state, task = here.state, executor.task
    text = inputs["input"] if task is None else description_of(task)
    how = {"name": name_of(executor.agent), "task": text, "request": text}
    if caller := here.tool or (here.seat and here.seat.handle):
        return {**how, "under": caller, "said": inputs["input"]}
    if task is not None:
        state.old_outputs.setdefault(id(task), task.output)
    later, state.started = state.started, True
    if later:
        return {**how, "after": _step_before(state, task), "fixed": True}
    # If a tool kicked this crew off, its tasks are what the tool's agent says.
    said = [step.description for step in state.tasks] or inputs["input"]
    return {**how, "fixed": state.in_batch, "said": said}


def _step_before(state: CrewRunState, task: Any) -> AgentRun | None:
    """Its own last try, or else the latest of the tasks that it has waited for."""
    before = state.steps.get(id(task))
    if task is None or before is not None:
        return before
    for earlier in state.tasks:
        if earlier is task:
            break
        if not (task.async_execution and earlier.async_execution):
            before = state.steps.get(id(earlier), before)
    return before


@contextmanager
def _acting(here: CrewFrame, seat: CrewAgentState, executor: Any) -> Iterator[None]:
    state = here.state
    seat.executor, seat.error = executor, None
    if executor.task is not None and not (here.seat or here.tool):
        state.steps[id(executor.task)] = seat.handle
    try:
        with state.aborting():
            watch_model(executor.llm)
            watch_cache(executor)
            watch_results(executor)
            watch_arguments()
        with seat.handle.inside(), FRAMES.at(CrewFrame(state, seat)), gating():
            yield
        with state.aborting():
            pass  # a tool's result can be the answer, with no model call left to abort
    except BaseException as error:
        seat.error = state.blame(error)
        raise
    finally:
        if seat is not here.delegate:  # that one ends with the delegation, after any retries
            seat.handle.end(seat.error)
