"""Makes one request of a Flow, and tells each of its kickoffs which agent it follows."""

from __future__ import annotations

import uuid
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from crewai.agent.core import AgentExecutor  # type: ignore[attr-defined]  # its own module has moved
from crewai.events import LLMStreamChunkEvent, crewai_event_bus
from crewai.flow import HumanFeedbackPending
from crewai.flow.runtime import Flow
from crewai.state.checkpoint_config import apply_checkpoint

from hopguard import Guard
from hopguard.adapters import (
    PatchedCall,
    Run,
    arelay,
    copy_marks,
    holding,
    mark,
    marks_of,
    relay,
    require_same_guard,
)
from hopguard.adapters.crewai.spec import ADAPTER
from hopguard.adapters.crewai.state import (
    FRAMES,
    CrewFrame,
    FlowFrame,
    FlowLine,
    flow_around,
    guard_of,
)

# The line of the method that last ended here. CrewAI runs a method's listeners in the method's own
# task or in tasks that it starts afterwards, so each listener finds the line that led to it.
_TRIGGER: ContextVar[FlowLine] = ContextVar("hopguard.crewai.trigger")


def is_flow(app: Any) -> bool:
    """Whether it is an app's Flow or Flow class. CrewAI's executor and memory are Flows too."""
    kind = app if isinstance(app, type) else type(app)
    internal = issubclass(kind, AgentExecutor) or kind.__module__.startswith("crewai.memory.")
    return issubclass(kind, Flow) and not (internal or getattr(kind, "is_crewai_internal", False))


def attach_flow(flow: Any, guard: Guard) -> None:
    for known in () if isinstance(flow, type) else marks_of(type(flow)):
        require_same_guard("This Flow's class", known.guard, guard)
    mark(flow, guard, what="This Flow")


def kickoff(call: PatchedCall) -> Any:
    if restored := _restored(call):
        return restored.kickoff(inputs=call.get("inputs"), input_files=call.get("input_files"))
    # With `stream=True`, it only returns `stream_events(...)`.
    return call.proceed() if call.instance.stream else _start(call)


def kickoff_async(call: PatchedCall) -> Any:
    if restored := _restored(call):
        return restored.kickoff_async(
            inputs=call.get("inputs"), input_files=call.get("input_files")
        )
    return call.proceed() if call.instance.stream else _astart(call)


def resume(call: PatchedCall) -> Any:
    return _start(call, _key(call.instance.pending_feedback))


def resume_async(call: PatchedCall) -> Any:
    return _astart(call, _key(call.instance.pending_feedback))


def stream(call: PatchedCall) -> Any:
    """A stream starts its Flow when it is first read, and has no public hook on that or its end."""
    frame, session = _prepare(call.instance), call.proceed()
    if frame is not None:
        ADAPTER.require(session, "_sync_iterator")
        items = relay(session._sync_iterator, step=partial(FRAMES.at, frame))
        session._sync_iterator = frame.run.stream(lambda: items)
    return session


def astream(call: PatchedCall) -> Any:
    frame, session = _prepare(call.instance), call.proceed()
    if frame is not None:
        ADAPTER.require(session, "_async_iterator")
        items = arelay(session._async_iterator, step=partial(FRAMES.at, frame))
        session._async_iterator = frame.run.astream(lambda: items)
    return session


def execute_method(call: PatchedCall, frame: object) -> Any:
    if isinstance(frame, FlowFrame) and frame.flow is call.instance and frame.begun is not None:
        return _execute_method(call, frame, frame.begun)
    return call.proceed()


async def _execute_method(call: PatchedCall, frame: FlowFrame, begun: set[str]) -> Any:
    frame.run.check()  # if a method caught the violation, don't run its listeners
    name, line = call["method_name"], FlowLine(_TRIGGER.get().last)
    looping = frame.looping or name in begun
    begun.add(name)
    _TRIGGER.set(line)
    with FRAMES.at(replace(frame, line=line, follows=line, looping=looping)):
        result = await call.proceed()
    if line.last is not None:
        frame.line.last = line.last  # for the Flow around this one
    return result


def _restored(call: PatchedCall) -> Any:
    """Return the Flow that CrewAI would build from a checkpoint, but with the same guard."""
    flow, checkpoint = call.instance, call.get("from_checkpoint")
    if checkpoint is None or _guard_of(flow) is None:
        return None
    if call.get("restore_from_state_id") is not None:
        return None  # CrewAI refuses the two together
    if (restored := apply_checkpoint(flow, checkpoint)) is not None:
        copy_marks(flow, restored)
    return restored


def _guard_of(flow: Any) -> Guard | None:
    return guard_of(flow if marks_of(flow) else type(flow)) if is_flow(flow) else None


def _key(pause: Any) -> Hashable | None:
    return None if pause is None else ("crewai.Flow", pause.flow_id)


def _opened(flow: Any) -> FlowFrame | None:
    """Return the frame of an outer method that has opened this very run, such as ``kickoff``."""
    frame = FRAMES.get()
    if isinstance(frame, FlowFrame) and frame.flow is flow and frame.begun is None:
        return frame
    return None


def _prepare(flow: Any, resumes: Hashable | None = None) -> FlowFrame | None:
    """Return the frame of a new run, unless this Flow is unguarded or needs none."""
    guard, frame = _guard_of(flow), FRAMES.get()
    if guard is None or _opened(flow):
        return None
    if isinstance(frame, CrewFrame) and frame.state.run.guard is guard:
        return None  # in an agent's tool, each crew is that agent's delegate
    if resumes is None and (outer := flow_around(guard)):
        return replace(outer, run=outer.run.part(), flow=flow, begun=None)
    run, line = Run(guard, "", resume=resumes), FlowLine()
    run.can_answer()
    return FlowFrame(run, flow, line, line)


def _start(call: PatchedCall, resumes: Hashable | None = None) -> Any:
    """Open the run in the caller's thread. CrewAI then calls the async method in a new task."""
    if (frame := _prepare(call.instance, resumes)) is None:
        return call.proceed()

    def body() -> Any:
        with FRAMES.at(frame):
            return call.proceed()

    return frame.run.call(body)


def _astart(call: PatchedCall, resumes: Hashable | None = None) -> Any:
    if frame := _opened(call.instance):
        return _run_methods(call, frame)
    if frame := _prepare(call.instance, resumes):
        return frame.run.call(_run_methods, call, frame)
    return call.proceed()


async def _run_methods(call: PatchedCall, frame: FlowFrame) -> Any:
    run = frame.run
    try:
        with FRAMES.at(replace(frame, begun=set())), holding(_TRIGGER, replace(frame.follows)):
            result = await call.proceed()
        run.check()  # CrewAI swallows the errors of listeners that race
    except Exception as error:
        if (text := run.last_answer(error)) is None:
            raise
        # For whoever reads the Flow's stream.
        crewai_event_bus.emit(frame.flow, LLMStreamChunkEvent(chunk=text, call_id=uuid.uuid4().hex))
        return text
    if isinstance(result, HumanFeedbackPending):
        run.pause(_key(result.context))
    return result
