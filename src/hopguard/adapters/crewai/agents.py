"""Reports each agent's start and end, from the executor that every way of running one uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crewai.events import AgentExecutionErrorEvent, crewai_event_bus
from crewai.hooks import HookAborted
from crewai.utilities.agent_utils import is_inside_event_loop

from hopguard.adapters import AgentRun, PatchedCall, Run, holding
from hopguard.adapters.crewai.caches import watch_cache
from hopguard.adapters.crewai.descriptions import description_of
from hopguard.adapters.crewai.models import watch_model
from hopguard.adapters.crewai.results import watch_results
from hopguard.adapters.crewai.slips import watch_arguments
from hopguard.adapters.crewai.state import (
    FRAMES,
    JUDGING,
    CrewAgentState,
    CrewFrame,
    CrewRunState,
    guard_of,
    guard_outside_crews,
    is_correction,
    name_of,
    new_state,
    where,
)
from hopguard.adapters.crewai.tools import gating


def report_abort(call: PatchedCall, _: object) -> Any:
    """End an aborted agent's event. CrewAI leaves it open, and fails at 100 in one thread."""
    agent, error = call.instance, call["e"]
    if is_correction(error) or (isinstance(error, HookAborted) and error.source == "hopguard"):
        event = AgentExecutionErrorEvent(agent=agent, task=call["task"], error=str(error))
        crewai_event_bus.emit(agent, event)
        raise error  # older versions would try the task again
    return call.proceed()


def judge(call: PatchedCall) -> Any:
    """Run a guardrail."""
    with holding(JUDGING, guard_of(None)):
        return call.proceed()


def invoke(call: PatchedCall) -> Any:
    here, executor = where(), call.instance
    # In an event loop, `invoke` only returns `invoke_async(...)`.
    if is_inside_event_loop() or _is_helper(here, executor):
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

    if own := _own_run(here):
        return own.run.call(act_alone, own)
    return act(here) if here else call.proceed()


def invoke_async(call: PatchedCall) -> Any:
    here, executor = where(), call.instance
    if _is_helper(here, executor):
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

    if own := _own_run(here):
        return own.run.call(act_alone, own)
    return act(here) if here else call.proceed()


def _answered(seat: CrewAgentState, result: Any) -> Any:
    if isinstance(text := result.get("output"), str):
        seat.answer = text
        seat.handle.answered(text)
    return result


def _own_run(here: CrewFrame | None) -> CrewRunState | None:
    """Return a run for an agent that has none, as under ``Task.execute_sync`` in a Flow.

    An agent also needs one if a tool kicks it off inside a request that the tool has opened.
    """
    if here is None:
        guard = guard_outside_crews()
        return None if guard is None else new_state(guard)
    state = here.state
    if here.tool is None or state.over or state.run.is_current():
        return None
    return CrewRunState(Run(state.run.guard, ""))


def _is_helper(here: CrewFrame | None, executor: Any) -> bool:
    """Whether this is CrewAI's planner or a guardrail: a tool-less agent that gets no handoff."""
    if executor.tools:
        return False
    if (judged := JUDGING.get()) is not None and judged is guard_of(None):
        return True
    if here is None or here.seat or here.tool or here.state.crew is None:
        return False
    return not any(task is executor.task for task in here.state.tasks)


def _waiting(here: CrewFrame, executor: Any) -> CrewAgentState | None:
    return here.delegate if here.delegate and here.delegate.agent is executor.agent else None


def _how(here: CrewFrame, executor: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `start_agent`."""
    state, task = here.state, executor.task
    caller = here.tool or (here.seat and here.seat.handle)
    message = inputs["input"] if caller else state.message or inputs["input"]
    text = message if task is None else description_of(task)
    how = {"name": name_of(executor.agent), "task": text, "request": text}
    judging = JUDGING.get() is state.run.guard
    if caller:
        return {**how, "under": caller, "said": inputs["input"], "fixed": judging}
    if task is not None:
        state.old_outputs.setdefault(id(task), task.output)
    later, state.started = state.started, True
    # A fixed step back to an earlier agent is no hop. So the steps of a looping Flow aren't fixed,
    # or no limit on hops would end the loop.
    fixed = judging or not (state.in_flow and state.in_flow.looping)
    if later:
        return {**how, "after": _step_before(state, task), "fixed": fixed}
    # If a tool kicked this crew off, its tasks count as the caller's message, for spotting repeats.
    said = [step.description for step in state.tasks] or inputs["input"]
    if (after := state.after) is not None:
        # A Flow may pass an answer on outside the task. Include it, so a new answer is no repeat.
        return {**how, "after": after.handle, "fixed": fixed, "said": [said, after.answer]}
    return {**how, "fixed": state.in_batch or judging, "said": said}


def _step_before(state: CrewRunState, task: Any) -> AgentRun | None:
    """Return the step that ``task`` follows: its own last try, or the latest task it awaited."""
    if state.crew is None and state.last is not None:
        return state.last.handle
    if (before := state.steps.get(id(task))) is not None:
        return before
    before = state.after.handle if state.after else None
    if task is None:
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
    if not (here.seat or here.tool):
        if executor.task is not None:
            state.steps[id(executor.task)] = seat.handle
        if JUDGING.get() is not state.run.guard:
            state.last = seat
    try:
        with state.aborting():
            watch_model(executor.llm)
            watch_cache(executor)
            watch_results(executor)
            watch_arguments()
        frame = CrewFrame(state, seat)
        with seat.handle.inside(), FRAMES.at(frame), holding(JUDGING, None), gating():
            yield
        with state.aborting():
            pass  # abort here too: if a tool's result is the answer, no model call follows
    except BaseException as error:
        seat.error = state.blame(error)
        raise
    finally:
        if seat is not here.delegate:  # a delegate ends with its delegation, after any retries
            seat.handle.end(seat.error)
