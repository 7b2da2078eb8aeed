"""Reports each agent's start and end, from the executor that every way of running one uses.

CrewAI's step hooks fire for a crew's own tasks only: not for a delegate or ``Agent.kickoff``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from crewai import Agent
from crewai.agents.agent_executor import AgentExecutor
from crewai.events import AgentExecutionErrorEvent, crewai_event_bus
from crewai.hooks import HookAborted
from crewai.utilities.agent_utils import is_inside_event_loop

from hopguard.adapters import AgentRun
from hopguard.adapters.crewai._kickoff import Kickoff, Seat, Where, at, name_of, where
from hopguard.adapters.crewai._models import watch_model
from hopguard.adapters.crewai._tools import gating


def _report_abort(original: Callable[..., Any], agent: Any, /, error: Any, task: Any) -> Any:
    """CrewAI leaves an aborted agent's event open, and fails once a thread has 100 of those."""
    if isinstance(error, HookAborted) and error.source == "hopguard":
        event = AgentExecutionErrorEvent(agent=agent, task=task, error=str(error))
        crewai_event_bus.emit(agent, event)
    return original(agent, error, task)


def _invoke(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    here = where()
    # In an event loop, `invoke` only returns `invoke_async(...)`.
    if here is None or is_inside_event_loop() or _is_helper(here, executor):
        return original(executor, *args, **kwargs)
    with here.kickoff.aborting():
        seat = _waiting(here, executor) or Seat(
            executor.agent, here.kickoff.run.start_agent(**_how(here, executor, *args, **kwargs))
        )
    with _acting(here, seat, executor):
        return original(executor, *args, **kwargs)


def _invoke_async(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    async def act(here: Where) -> Any:
        with here.kickoff.aborting():
            seat = _waiting(here, executor) or Seat(
                executor.agent,
                await here.kickoff.run.astart_agent(**_how(here, executor, *args, **kwargs)),
            )
        with _acting(here, seat, executor):
            return await original(executor, *args, **kwargs)

    here = where()
    if here is None or _is_helper(here, executor):
        return original(executor, *args, **kwargs)
    return act(here)


def _is_helper(here: Where, executor: Any) -> bool:
    """CrewAI's planner and guardrails are agents with no tools, and nobody hands them control."""
    called = here.seat or here.tool
    is_step = any(task is executor.task for task in here.kickoff.crew.tasks)
    return not (called or is_step or executor.tools)


def _waiting(here: Where, executor: Any) -> Seat | None:
    return here.delegate if here.delegate and here.delegate.agent is executor.agent else None


def _how(here: Where, executor: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `start_agent`."""
    kickoff, task = here.kickoff, executor.task
    text = inputs["input"] if task is None else _description(task)
    how = {"name": name_of(executor.agent), "task": text, "request": text}
    if caller := here.tool or (here.seat and here.seat.handle):
        return {**how, "under": caller, "said": inputs["input"]}
    later, kickoff.started = kickoff.started, True
    if later:
        return {**how, "after": _step_before(kickoff, task), "fixed": True}
    # If a tool kicked this crew off, its tasks are what the tool's agent says.
    return {**how, "fixed": kickoff.in_batch, "said": [t.description for t in kickoff.crew.tasks]}


def _description(task: Any) -> str:
    """The description without the plan or chat history that CrewAI appends, which is private."""
    written: str = task._input_description or task.description
    return written if task.description.startswith(written) else str(task.description)


def _step_before(kickoff: Kickoff, task: Any) -> AgentRun | None:
    """Its own last try, or else the latest of the tasks that it has waited for."""
    before = kickoff.steps.get(id(task))
    if task is None or before is not None:
        return before
    for earlier in kickoff.crew.tasks:
        if earlier is task:
            break
        if not (task.async_execution and earlier.async_execution):
            before = kickoff.steps.get(id(earlier), before)
    return before


@contextmanager
def _acting(here: Where, seat: Seat, executor: Any) -> Iterator[None]:
    kickoff = here.kickoff
    seat.executor, seat.error = executor, None
    if executor.task is not None and not (here.seat or here.tool):
        kickoff.steps[id(executor.task)] = seat.handle
    try:
        with kickoff.aborting():
            watch_model(executor.llm)
        with seat.handle.inside(), at(Where(kickoff, seat)), gating():
            yield
        with kickoff.aborting():
            pass  # a tool's result can be the answer, with no model call left to abort
    except BaseException as error:
        seat.error = kickoff.blame(error)
        raise
    finally:
        if seat is not here.delegate:  # that one ends with the delegation, after any retries
            seat.handle.end(seat.error)


HOOKS: list[tuple[type, str, Callable[..., Any]]] = [
    (AgentExecutor, "invoke", _invoke),
    (AgentExecutor, "invoke_async", _invoke_async),
]
# Private, and the only place where a task's error passes in the context that started it.
if hasattr(Agent, "_check_execution_error"):
    HOOKS.append((Agent, "_check_execution_error", _report_abort))
