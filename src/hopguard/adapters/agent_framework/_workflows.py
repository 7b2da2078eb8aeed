"""Opens a run around a workflow, and follows which agent is behind each executor's messages."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from agent_framework import AgentExecutor, Executor, RawAgent, Workflow, WorkflowAgent

from hopguard import Guard, Violation
from hopguard.adapters import require_same_guard
from hopguard.adapters.agent_framework._frames import Frame, Visit, current_frame, is_a
from hopguard.adapters.agent_framework._messages import is_broadcast
from hopguard.adapters.agent_framework._turns import WorkflowWatch

_GUARD = "_hopguard_guard"
Original = Callable[..., Any]


def put_under(workflow: Workflow, guard: Guard) -> None:
    require_same_guard("This workflow", _guard_of(workflow), guard)
    setattr(workflow, _GUARD, guard)


def _guard_of(workflow: Workflow) -> Guard | None:
    return getattr(workflow, _GUARD, None)


def run_core(original: Original, workflow: Workflow, /, **call: Any) -> Any:
    """Private: it is the one stream of events behind ``run``, whether or not that streams."""
    frames = _frames_for(workflow, call)
    events = original(workflow, **call)
    return events if frames is None else _watched(events, *frames)


def cancel_pending_requests(
    original: Original, workflow: Workflow, /, *args: Any, **call: Any
) -> Any:
    """It lets the waiting agents carry on, and doesn't go through ``run``."""
    frames = _frames_for(workflow, {**call, "cancels": True})
    if frames is None:
        return original(workflow, *args, **call)

    async def watched() -> Any:
        with _running(*frames), frames[0].entered():
            return await original(workflow, *args, **call)

    return watched()


def run_with_tracing(original: Original, workflow: Workflow, /, **call: Any) -> Any:
    """Private: the function that it is given is the first code to run in the workflow's span."""
    frame = current_frame()
    watch = frame and frame.watch
    if isinstance(watch, WorkflowWatch) and watch.workflow is workflow and watch.is_new:
        watch.is_new = False
        deliver_input = call["initial_executor_fn"]
        call["initial_executor_fn"] = lambda: watch.start(deliver_input)
    return original(workflow, **call)


def _frames_for(workflow: Workflow, call: Mapping[str, Any]) -> tuple[Frame, Frame | None] | None:
    """Return the workflow's frame, and the frame of the guarded run that it is a part of."""
    guard, outer = _guard_of(workflow), current_frame()
    if outer is not None and outer.is_live:
        require_same_guard("The workflow inside this run", guard, outer.watch.guard)
        last = outer.last if outer.visit is None else None
        return Frame(outer.watch, workflow.name, outer.under, last), outer
    guard = guard or (outer.watch.guard if outer else None)
    return (Frame(WorkflowWatch(guard, workflow, call), workflow.name), None) if guard else None


@contextmanager
def _running(frame: Frame, outer: Frame | None) -> Iterator[None]:
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        frame.ended = True
        if outer is None:
            frame.watch.close(error)
        else:
            outer.last = next(filter(None, reversed(frame.senders.values())), frame.last)


async def _watched(
    events: AsyncGenerator[Any, None], frame: Frame, outer: Frame | None
) -> AsyncGenerator[Any, None]:
    with _running(frame, outer):
        try:
            while True:
                with frame.entered():  # and not across the yield, where the reader's code runs
                    event = await anext(events, None)
                if event is None:
                    return
                yield event
        except Violation:
            if outer is None and isinstance(frame.watch, WorkflowWatch):
                await frame.watch.drop_broadcasts()
            raise
        finally:
            await events.aclose()


def execute(
    original: Original,
    executor: Executor,
    /,
    message: Any,
    source_executor_ids: list[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    def body() -> Any:
        return original(executor, message, source_executor_ids, *args, **kwargs)

    flow = current_frame()
    if flow is None or not flow.watch.is_open:
        return body()
    senders = [flow.senders.get(source, flow.last) for source in source_executor_ids]
    last = max(filter(None, senders), key=_hop, default=None)
    frame = Frame(flow.watch, executor.id, flow.under, last, executor=executor)
    return _execute(body, frame, flow, _opaque_agent(executor, message))


def _hop(visit: Visit) -> int:
    return visit.agent.package.hop


def _opaque_agent(executor: Executor, message: Any) -> str | None:
    """Name an agent that is about to run where no hook sees it start, such as a remote one."""
    if not isinstance(executor, AgentExecutor):
        return None
    agent = executor.agent
    if isinstance(agent, (RawAgent, WorkflowAgent)) or is_broadcast(message):
        return None
    return agent.name or executor.id


async def _execute(
    body: Callable[[], Awaitable[None]], frame: Frame, flow: Frame, opaque: str | None
) -> None:
    executor_id, before, error = frame.name, frame.last, None
    try:
        if opaque is not None:
            frame.name = opaque
            frame.in_control()
        with frame.watch.inside(), frame.entered():
            await body()
        if is_a(frame.executor, "MagenticOrchestrator"):
            _check_next_speaker(frame)
    except BaseException as raised:
        error = raised
        raise
    finally:
        frame.ended = True
        if frame.visit is not None:
            frame.visit.agent.end(error)
        last = frame.visit or frame.last
        # An agent's executor that only took in a broadcast has sent nothing.
        if last is not before or not isinstance(frame.executor, AgentExecutor):
            flow.senders.pop(executor_id, None)
            flow.senders[executor_id] = last


def _check_next_speaker(frame: Frame) -> None:
    """Magentic ends as a success when its manager picks nobody it has. Only its fields tell."""
    progress = getattr(frame.executor, "_progress_ledger", None)
    team = getattr(frame.executor, "_participant_registry", None)
    if progress and team and frame.last and not progress.is_request_satisfied.answer:
        name = progress.next_speaker.answer
        if isinstance(name, str) and name and name not in team.participants:
            reason = progress.next_speaker.reason
            frame.last.agent.hand_off(name, reachable=list(team.participants), reason=reason)
