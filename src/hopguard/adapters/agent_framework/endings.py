"""Ends a stopped workflow: runs no more of it, gives the last answer, and readies the next turn."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from agent_framework import Workflow, WorkflowEvent, WorkflowRunState

from hopguard.adapters.agent_framework.answers import TextOutput
from hopguard.adapters.agent_framework.frames import AgentFrameworkFrame, AgentFrameworkRunState
from hopguard.adapters.agent_framework.messages import is_broadcast

_IDLE = (WorkflowRunState.IDLE, WorkflowRunState.IDLE_WITH_PENDING_REQUESTS)


async def with_last_answer(
    events: AsyncGenerator[WorkflowEvent[Any], None],
    state: AgentFrameworkRunState,
    output: TextOutput,
    *,
    streaming: bool,
) -> AsyncGenerator[WorkflowEvent[Any], None]:
    """Relay the events. Those of a stopped run show no failure, and the answer once."""
    async with aclosing(events):
        async for event in events:
            if (answer := state.last_answer()) is None:
                yield event
            elif event.type == "executor_failed":
                yield WorkflowEvent.executor_completed(event.executor_id or "")
            elif state.agent_answers:
                yield event
            elif event.type == "status" and event.state in _IDLE:
                data = output.shape(answer, streaming)
                yield WorkflowEvent("output", data, executor_id=output.executor_id)
                yield event
            elif getattr(event.data, "message_id", None) != answer.message_id:
                # Hold back only the last answer, as another branch may still be talking.
                yield event


@asynccontextmanager
async def halting(frame: AgentFrameworkFrame) -> AsyncIterator[None]:
    """Run one step. If there is a last answer, drop the remaining work instead of raising."""
    state = frame.state
    outermost = frame.workflow if frame.workflow is state.workflow else None
    try:
        yield
    except Exception as error:
        if outermost is None or state.last_answer(error) is None:
            raise
    finally:
        frame.keep_unsent()
    if outermost is not None and state.last_answer() is not None:
        await drop_work(outermost, keep_broadcasts=True)  # before a checkpoint can hold it


@asynccontextmanager
async def sparing_other_branches(
    frame: AgentFrameworkFrame, flow: AgentFrameworkFrame
) -> AsyncIterator[None]:
    """Hold back a stop until the executors in other branches have ended the calls that they are in.

    The framework would cancel them halfway, and an agent's history would lose its call's result.
    """
    done = asyncio.Event()
    flow.busy.add(done)
    try:
        try:
            yield
        finally:
            flow.busy.discard(done)
            done.set()
    except Exception:
        if frame.state.run.stopped is not None:
            for other in list(flow.busy):
                await other.wait()
        raise


async def drop_work(workflow: Workflow, *, keep_broadcasts: bool = False) -> None:
    """Drop queued work, which would block or pollute the next run. There is no public way."""
    queue = workflow._runner.context
    for messages in (await queue.drain_messages()).values():
        for message in messages:
            if keep_broadcasts and is_broadcast(message):
                await queue.send_message(message)
    for edges in workflow._runner._edge_runners:
        edges.restore_state(None)  # a fan-in holds the answers of the branches that finished


def reopen(workflow: Workflow) -> None:
    """Reset a failed workflow, or ``as_agent()`` would refuse every later message.

    ``status`` has no setter.
    """
    if workflow.status is WorkflowRunState.FAILED:
        workflow._status = WorkflowRunState.IDLE
