"""Runs an executor as an agent, in the request of its caller's envelope or in one of its own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import Event, EventQueue

from hopguard import Guard
from hopguard._api.agent import AgentCall, DecoratedAgent
from hopguard._runtime.context import enter, leave, open_scope
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.recovery import LastAnswer
from hopguard.adapters import violation_in
from hopguard.adapters._kit.transport import Admission, TurnedAway, claim
from hopguard.adapters.a2a import contexts, pauses
from hopguard.adapters.a2a.events import TaskEvents
from hopguard.core.options import require

Execute = Callable[[RequestContext, EventQueue], Awaitable[None]]


def attach(
    executor: AgentExecutor,
    guard: Guard,
    *,
    name: str | None,
    require_envelope: bool = False,
    max_age: float = 300,
) -> None:
    """With ``name=None`` the executor is no agent, and opens no request but an envelope's."""
    is_name = name is None or (isinstance(name, str) and bool(name))
    require(is_name, "name", "the agent's name, or None", name)
    server = _A2aServer(Admission(guard, require_envelope=require_envelope, max_age=max_age), name)
    claim(executor, guard, sends=False)
    if name is not None:
        guard.declare(name)
    execute, cancel = executor.execute, executor.cancel

    async def guarded_execute(context: RequestContext, event_queue: EventQueue) -> None:
        await server.serve(execute, context, event_queue)

    async def guarded_cancel(context: RequestContext, event_queue: EventQueue) -> None:
        await cancel(context, server.for_cancelling(context, event_queue))

    vars(executor).update(execute=guarded_execute, cancel=guarded_cancel)


class _A2aServer:
    def __init__(self, admission: Admission, name: str | None) -> None:
        self._admission = admission
        self._config = admission.config
        self._agent = name and DecoratedAgent(self._config, _as_agent, None, {"name": name})
        self._running: dict[str | None, TaskEvents] = {}  # by task

    async def serve(self, execute: Execute, context: RequestContext, queue: EventQueue) -> None:
        events = TaskEvents(queue, context)
        try:
            events.incoming = self._admission.admit_task(contexts.envelope_in(context))
        except TurnedAway as refusal:
            return await events.turn_away(refusal)
        self._running[context.task_id] = events
        try:
            with self._request(context, events):
                await self._run(execute, context, events)
        except Exception as error:
            # Not raised: the SDK would send the error's whole text to whoever called.
            if (violation := violation_in(error)) is None:
                raise await events.failure(error)  # noqa: B904 - it is the error, or has it as cause
            await events.refuse(violation)
        else:
            # A stop that ended in a last answer.
            stop = events.request and events.request.ledger.tripped
            await (events.refuse(stop) if stop else events.finish())
        finally:
            self._running.pop(context.task_id, None)

    def for_cancelling(self, context: RequestContext, queue: EventQueue) -> EventQueue:
        running = self._running.get(context.task_id)
        return _CancelEvents(queue, running) if running else queue

    def _request(self, context: RequestContext, events: TaskEvents) -> AbstractContextManager[None]:
        if events.incoming is not None:
            events.request = events.incoming.request
            return events.incoming.inside()
        return self._own_request(context, events) if self._agent else nullcontext()

    @contextmanager
    def _own_request(self, context: RequestContext, events: TaskEvents) -> Iterator[None]:
        text, earlier = context.get_user_input(), contexts.earlier_turns(context)
        entry = RequestEntry(
            self._config, text, earlier, (), context.context_id, join=False, found=True
        )
        entry.begin()
        request = events.request = entry.request
        # It joins a request that came in an HTTP header, and the task may outlast that call.
        held = entry.joins is not None and request.hold()
        answer = events.answer = LastAnswer(entry)
        entered, error = enter(entry.scopes, entry.trace_context), None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            leave(entered)
            answer.give_up(error)
            answer.take(request.ledger.tripped)
            answer.close()
            if held:
                request.release(error)
            entry.finish(error)

    async def _run(self, execute: Execute, context: RequestContext, events: TaskEvents) -> None:
        text, scope = context.get_user_input(), open_scope(self._config)
        if not self._agent or scope is None:
            return await execute(contexts.for_executor(context, text), events)

        async def work(restored: str) -> None:
            turn = events.turn = call.active.turn
            events.on_pause = lambda: pauses.keep(scope.request, context, turn)
            await execute(contexts.for_executor(context, restored), events)

        if context.current_task is not None:
            pauses.resume(scope, context)
        call = _ExecutorCall(self._agent, context, work)
        await self._agent.run(call)


async def _as_agent(task: str, work: Callable[[str], Awaitable[None]]) -> None:
    """The function that stands for an executor. The guard puts the user's words in ``task``."""
    await work(task)


class _ExecutorCall(AgentCall):
    exists = True

    def __init__(self, agent: DecoratedAgent, context: RequestContext, work: Any) -> None:
        super().__init__(agent, (context.get_user_input(), work), {})
        self._context = context

    def said(self) -> Any:
        return contexts.said_in(self._context)


class _CancelEvents(EventQueue):
    """The queue for a cancellation. It adds the reply for the running task's work so far."""

    def __init__(self, queue: EventQueue, running: TaskEvents) -> None:
        self._queue = queue
        self._running = running

    async def enqueue_event(self, event: Event) -> None:
        await self._queue.enqueue_event(self._running.prepared(event))
