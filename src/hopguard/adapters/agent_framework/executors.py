"""Follows which agent is behind each executor's messages."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from agent_framework import AgentExecutor, Executor, RawAgent, WorkflowAgent

from hopguard.adapters import PatchedCall
from hopguard.adapters.agent_framework.endings import halting, sparing_other_branches
from hopguard.adapters.agent_framework.frames import AgentFrameworkFrame, AgentFrameworkVisit, is_a
from hopguard.adapters.agent_framework.messages import is_broadcast


def execute(call: PatchedCall, flow: AgentFrameworkFrame) -> Any:
    if not flow.state.is_open:
        return call.proceed()
    executor = call.instance
    senders = [flow.senders.get(source, flow.last) for source in call["source_executor_ids"]]
    last = max(filter(None, senders), key=_hop, default=None)
    frame = AgentFrameworkFrame(
        flow.state, executor.id, flow.under, last, executor=executor, workflow=flow.workflow
    )
    return _unless_stopped(call, frame, flow)


async def _unless_stopped(
    call: PatchedCall, frame: AgentFrameworkFrame, flow: AgentFrameworkFrame
) -> None:
    executor, message = call.instance, call["message"]
    only_listens = isinstance(executor, AgentExecutor) and is_broadcast(message)
    async with halting(frame), sparing_other_branches(frame, flow):
        if not only_listens and frame.state.last_answer() is not None:
            frame.state.run.check()
        await _execute(call.proceed, frame, flow, _opaque_agent(executor, message))


def _hop(visit: AgentFrameworkVisit) -> int:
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
    body: Callable[[], Awaitable[None]],
    frame: AgentFrameworkFrame,
    flow: AgentFrameworkFrame,
    opaque: str | None,
) -> None:
    executor_id, before, error = frame.name, frame.last, None
    try:
        if opaque is not None:
            frame.name = opaque
            frame.in_control()
        with frame.state.inside(), frame.entered():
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


def _check_next_speaker(frame: AgentFrameworkFrame) -> None:
    """Report a speaker that Magentic's manager made up. The run would end as a success.

    Only the orchestrator's private fields show this.
    """
    progress = getattr(frame.executor, "_progress_ledger", None)
    team = getattr(frame.executor, "_participant_registry", None)
    if progress and team and frame.last and not progress.is_request_satisfied.answer:
        name = progress.next_speaker.answer
        if isinstance(name, str) and name and name not in team.participants:
            reason = progress.next_speaker.reason
            frame.last.agent.hand_off(name, reachable=list(team.participants), reason=reason)
