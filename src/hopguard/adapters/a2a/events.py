"""The queue that an executor publishes to. It adds the replies, and ends a task that is stopped."""

from __future__ import annotations

import copy
import sys
import uuid
from collections.abc import Callable
from typing import Any

from a2a.server.agent_execution import RequestContext
from a2a.server.events import Event, EventQueue
from a2a.types import (
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from a2a.utils.errors import A2AError, InternalError

from hopguard import Violation
from hopguard._remote import calls
from hopguard._remote.tasks import IncomingTask
from hopguard._runtime.recovery import LastAnswer
from hopguard._runtime.request import OpenRequest
from hopguard.adapters import violation_in
from hopguard.adapters._kit.transport import TurnedAway
from hopguard.core.turns import AgentTurn


class TaskEvents(EventQueue):
    """One call's events. No event is held back, so a reply covers what has happened by then."""

    incoming: IncomingTask | None = None
    request: OpenRequest | None = None
    turn: AgentTurn | None = None
    """The executor's turn, once it has started as an agent."""
    answer: LastAnswer | None = None
    on_pause: Callable[[], None] | None = None
    """Called before a caller can learn that the task waits for its next message."""

    def __init__(self, queue: EventQueue, context: RequestContext) -> None:
        self._queue = queue
        self._context = context
        task = context.current_task
        self._status = task.status if task else None  # None until there is a task
        self._replied = False
        self._waits = False  # this call has paused the task
        self._is_over = False  # the caller has a message, or the task's last status
        self._refused = False

    def __getattr__(self, name: str) -> Any:
        """Pass on the extra methods of the SDK's older queue, which an executor may still call."""
        return getattr(vars(self).get("_queue"), name)

    async def enqueue_event(self, event: Event) -> None:
        if not self._is_over and (stop := self._stop_behind(event)):
            await self.refuse(stop)  # the executor has caught it, and may be quoting it
        if not self._refused:
            await self._queue.enqueue_event(self.prepared(event))

    def prepared(self, event: Event, raised: Violation | None = None) -> Event:
        """Return the event to publish: with our reply, and without the words that we restored."""
        if isinstance(event, TaskArtifactUpdateEvent):
            return event
        event = copy.deepcopy(event)
        self._put_back_message(event)
        if isinstance(event, Message):
            self._is_over = True
        else:
            self._status = event.status
            self._is_over |= event.status.state in TERMINAL_TASK_STATES
            self._waits = event.status.state in INTERRUPTED_TASK_STATES
        if self.request and self.on_pause:
            self.request.recorder.mark_paused(self._waits)
            if self._waits:
                self.on_pause()
        if self._is_over or self._waits:
            event.metadata.update(self._last_reply(raised))
        elif not self._replied:  # with return_immediately, it may be all that the caller reads
            event.metadata.update(self._reply(None))
        return event

    async def turn_away(self, refusal: TurnedAway) -> None:
        """Answer a call that may not run. A task that it names stays as it is."""
        status = self._saying(TaskState.TASK_STATE_REJECTED, refusal.violation.summary)
        task = Task(id=self._context.task_id, context_id=self._context.context_id, status=status)
        if self._status is not None:  # the SDK passes on a second Task, and doesn't store it
            task.status.state = self._status.state
        task.metadata[calls.REJECTED] = refusal.cause
        await self._queue.enqueue_event(task)

    async def refuse(self, violation: Violation) -> None:
        """End the task, showing only the summary, which has no user text. The rest is sealed."""
        if self._is_over:
            return
        self._refused = True
        text = self.answer.take(violation) if self.answer else None
        if text is None:
            status = self._saying(TaskState.TASK_STATE_FAILED, violation.summary)
        else:
            status = self._saying(TaskState.TASK_STATE_COMPLETED, text)
        is_ours = self.request is not None and violation in self.request.ledger.violations
        event = self.prepared(self._update(status), violation if is_ours else None)
        await self._queue.enqueue_event(event)

    async def finish(self) -> None:
        """The executor has returned. If it has left its task at work, that needs a reply too."""
        if self._status is not None and not (self._is_over or self._waits):
            if self.on_pause:
                self.on_pause()
            await self._publish_reply(self._status)

    async def failure(self, error: Exception) -> Exception:
        """Return what to raise for the executor's own error. The SDK then fails the task."""
        if self.incoming is None:
            return error
        if self._status is not None and not self._is_over:  # for a caller that polls
            await self._publish_reply(TaskStatus(state=TaskState.TASK_STATE_WORKING))
        if not isinstance(sent := error, A2AError):
            sent = InternalError(str(error))
            sent.__cause__ = error
        sent.data = {**(sent.data or {}), **self._last_reply(None)}
        return sent

    def _stop_behind(self, event: Event) -> Violation | None:
        if self.request is not None and self.request.ledger.tripped:
            return self.request.ledger.tripped
        # Neither a blocked tool nor a request that the executor opened itself trips this ledger. So
        # if the executor publishes a failure, look at the exception that it is handling.
        status = event.status if isinstance(event, (Task, TaskStatusUpdateEvent)) else None
        failed = status is not None and status.state == TaskState.TASK_STATE_FAILED
        return violation_in(sys.exc_info()[1]) if failed else None

    def _put_back_message(self, event: Message | Task | TaskStatusUpdateEvent) -> None:
        """Executors copy the caller's message into their task. Store it as it came."""
        if (sent := self._context.message) is not None and not isinstance(event, Message):
            for message in (event.status.message, *getattr(event, "history", ())):
                if message.message_id == sent.message_id and message.role == sent.role:
                    message.CopyFrom(sent)

    async def _publish_reply(self, status: TaskStatus) -> None:
        if reply := self._last_reply(None):
            event = self._update(status)
            event.metadata.update(reply)
            await self._queue.enqueue_event(event)

    def _last_reply(self, raised: Violation | None) -> dict[str, str]:
        if self.incoming is not None and self.turn is not None:
            self.incoming.ledger.answering(self.turn)
        return self._reply(raised)

    def _reply(self, raised: Violation | None) -> dict[str, str]:
        self._replied = True
        if self.incoming is not None:
            with calls.carried(self.incoming.request.config):
                return {calls.REPLY: self.incoming.reply_so_far(raised)}
        return {}

    def _update(self, status: TaskStatus) -> Task | TaskStatusUpdateEvent:
        task_id, context_id = self._context.task_id, self._context.context_id
        if self._status is None:
            history = [self._context.message] if self._context.message else []
            return Task(id=task_id, context_id=context_id, status=status, history=history)
        return TaskStatusUpdateEvent(task_id=task_id, context_id=context_id, status=status)

    def _saying(self, state: TaskState, text: str) -> TaskStatus:
        message = Message(
            message_id=str(uuid.uuid4()),
            task_id=self._context.task_id,
            context_id=self._context.context_id,
            role=Role.ROLE_AGENT,
            parts=[Part(text=text)],
        )
        status = TaskStatus(state=state, message=message)
        status.timestamp.GetCurrentTime()
        return status
