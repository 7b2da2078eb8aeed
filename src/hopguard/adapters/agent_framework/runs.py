"""Opens a run around a workflow, or makes the workflow a part of the run that is open."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from agent_framework import AgentExecutor, Workflow, WorkflowAgent, WorkflowExecutor
from agent_framework._middleware import AgentMiddlewarePipeline, ChatMiddlewarePipeline

from hopguard import ConfigurationError, Guard, Violation
from hopguard.adapters import PatchedCall, arelay, mark, marks_of, require_same_guard
from hopguard.adapters.agent_framework.endings import drop_work, halting, reopen, with_last_answer
from hopguard.adapters.agent_framework.frames import FRAMES, AgentFrameworkFrame, is_a
from hopguard.adapters.agent_framework.spec import ADAPTER
from hopguard.adapters.agent_framework.turns import AgentFrameworkWorkflowState


def attach(app: Any, guard: Guard) -> Any:
    """Guard a built workflow, or the one behind ``workflow.as_agent()``, in place."""
    workflow = app.workflow if isinstance(app, WorkflowAgent) else app
    if not isinstance(workflow, Workflow):
        raise ConfigurationError(
            f"For Agent Framework, instrument a built Workflow, not a {type(app).__name__}: "
            "workflow = hopguard.instrument(builder.build(), guard). For one agent, that is "
            "WorkflowBuilder(start_executor=agent).build()."
        )
    _require_fields(workflow)
    mark(workflow, guard, what="This workflow")
    return app


def _require_fields(workflow: Workflow) -> None:
    """Check for the private fields that we read. They exist only on instances."""
    ADAPTER.require(AgentMiddlewarePipeline(), "_middleware")
    ADAPTER.require(ChatMiddlewarePipeline(), "_middleware")
    ADAPTER.require(workflow, "_runner", "_status")
    ADAPTER.require(workflow._runner, "state", "context", "_edge_runners")
    for executor in workflow.executors.values():
        if isinstance(executor, AgentExecutor):
            ADAPTER.require(executor, "_cache")
        if is_a(executor, "HandoffAgentExecutor"):
            ADAPTER.require(
                executor,
                "_handoff_targets",
                "_autonomous_mode_turns",
                "_autonomous_mode_turn_limit",
            )
        elif is_a(executor, "MagenticOrchestrator"):
            ADAPTER.require(executor, "_progress_ledger", "_participant_registry")
        elif isinstance(executor, WorkflowExecutor):
            _require_fields(executor.workflow)
        elif isinstance(agent := getattr(executor, "agent", None), WorkflowAgent):
            _require_fields(agent.workflow)


def run_core(call: PatchedCall) -> Any:
    """The one stream of events behind ``run``, whether or not that streams."""
    frames = _frames_for(call, "message", "responses", "checkpoint_id")
    if frames is None:
        return call.proceed()
    frame, outer = frames
    each = frame.state.see_event if outer is None else None
    return arelay(call.proceed(), step=frame.entered, whole=_running(frame, outer), each=each)


def cancel_pending_requests(call: PatchedCall) -> Any:
    frames = _frames_for(call, "checkpoint_id", cancels=True)
    if frames is None:
        return call.proceed()

    async def guarded() -> Any:
        async with _running(*frames):
            with frames[0].entered():
                return await call.proceed()

    return guarded()


def run_with_tracing(call: PatchedCall, frame: AgentFrameworkFrame) -> Any:
    """Open the run from the first function that runs in the workflow's span."""
    state = frame.state
    if not (
        isinstance(state, AgentFrameworkWorkflowState)
        and state.workflow is call.instance
        and state.is_new
    ):
        return call.proceed()
    state.is_new = False

    async def start() -> None:
        async with halting(frame):  # cancelling a request runs its agent from here
            await state.start(call["initial_executor_fn"])

    events = call.proceed(initial_executor_fn=start)
    if state.output is None:
        return events
    return with_last_answer(events, state, state.output, streaming=call["streaming"])


def _frames_for(
    call: PatchedCall, *inputs: str, cancels: bool = False
) -> tuple[AgentFrameworkFrame, AgentFrameworkFrame | None] | None:
    """Return the workflow's frame, and the frame of the guarded run that it is a part of."""
    workflow, outer = call.instance, FRAMES.get()
    guard = ADAPTER.guard_for(workflow, outer.state.guard if outer else None)
    if guard is None:
        return None
    if not marks_of(workflow):
        _require_fields(workflow)
    if outer is not None and outer.is_live:
        require_same_guard("The workflow inside this run", guard, outer.state.guard)
        last = outer.last if outer.visit is None else None
        return AgentFrameworkFrame(
            outer.state, workflow.name, outer.under, last, workflow=workflow
        ), outer
    given = {name: call[name] for name in inputs}
    state = AgentFrameworkWorkflowState(guard, workflow, cancels=cancels, **given)
    return AgentFrameworkFrame(state, workflow.name, workflow=workflow), None


@asynccontextmanager
async def _running(
    frame: AgentFrameworkFrame, outer: AgentFrameworkFrame | None
) -> AsyncIterator[None]:
    state, error = frame.state, None
    try:
        yield
    except BaseException as raised:
        error = raised
        is_ours = isinstance(raised, Violation) or (state.is_open and state.run.stopped)
        if is_ours and frame.workflow is not None:
            await drop_work(frame.workflow)
            reopen(frame.workflow)
        raise
    finally:
        frame.ended = True
        if outer is None:
            state.close(error)
        else:
            outer.last = next(filter(None, reversed(frame.senders.values())), frame.last)
