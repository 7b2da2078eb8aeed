"""Reports each run of an agent."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from agent_framework import AgentResponse, BaseChatClient, RawAgent, ResponseStream
from agent_framework.observability import AgentTelemetryLayer

from hopguard.adapters import PatchedCall, arelay
from hopguard.adapters.agent_framework.formats import MESSAGES
from hopguard.adapters.agent_framework.frames import (
    FRAMES,
    AgentFrameworkFrame,
    AgentFrameworkRunState,
    AgentFrameworkVisit,
    framework_span,
    is_a,
)
from hopguard.adapters.agent_framework.messages import last_text, messages_in, words_in
from hopguard.adapters.agent_framework.models import OWN_CALL
from hopguard.adapters.agent_framework.spec import ADAPTER


def run(call: PatchedCall) -> Any:
    """The innermost ``run``: past the agent's middleware, and inside the framework's span."""
    agent, caller, changes = call.instance, FRAMES.get(), {}
    if caller is None or not caller.is_live:
        guard = ADAPTER.guard_for(agent, caller.state.guard if caller else None)
        if guard is None:
            return call.proceed()
        caller = AgentFrameworkFrame(AgentFrameworkRunState(guard))  # a request of its own
        caller.state.prepare(words_in(call["messages"]))
    if _is_or_wraps_a_client(agent.client):
        changes["client_kwargs"] = {**(call["client_kwargs"] or {}), OWN_CALL: True}
    guarded = _GuardedAgentCall(caller, agent, call["messages"], call["session"])
    result = call.proceed(**changes)
    return guarded.stream(result) if call["stream"] else guarded.answer(result)


def _is_or_wraps_a_client(client: object, depth: int = 3) -> bool:
    """Any other kind of client might send our mark on to its provider."""
    if isinstance(client, BaseChatClient):
        return True
    held = [
        one
        for value in getattr(client, "__dict__", {}).values()
        for one in _members(value)
        if hasattr(type(one), "get_response")
    ]
    return depth > 0 and any(_is_or_wraps_a_client(one, depth - 1) for one in held)


def _members(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple)) else [value]


class _GuardedAgentCall:
    _frame: AgentFrameworkFrame  # set once the agent has started

    def __init__(
        self, caller: AgentFrameworkFrame, agent: RawAgent[Any], messages: Any, session: Any
    ) -> None:
        self._alone = not caller.state.is_open
        self._caller = caller
        self._name = agent.name or agent.id
        self._messages = messages
        self._session = session
        self._hands_off = caller.own_agent is agent and is_a(
            caller.executor, "HandoffAgentExecutor"
        )
        self._arrival = caller.arrival(last_text(messages), by_handoff=self._hands_off)
        # One that middleware consults, such as a moderator, is not in the line of control.
        self._aside = caller.own_agent not in (None, agent)
        if self._aside and caller.last is not None:
            self._arrival = {"under": caller.last.agent, "fixed": True}
        self._span = framework_span() if isinstance(agent, AgentTelemetryLayer) else None
        self._response: AgentResponse[Any] | None = None

    async def answer(self, pending: Awaitable[AgentResponse[Any]]) -> AgentResponse[Any]:
        try:
            async with self._running():
                with self._inside():
                    self._response = await pending
                return self._response
        finally:
            _drop_if_unstarted(pending)

    def stream(self, inner: ResponseStream[Any, Any]) -> ResponseStream[Any, Any]:
        updates = arelay(inner, step=self._inside, whole=self._streaming(inner))
        return ResponseStream(updates, finalizer=lambda _: inner.get_final_response())

    @asynccontextmanager
    async def _streaming(self, inner: ResponseStream[Any, Any]) -> AsyncIterator[None]:
        try:
            async with self._running(), inner:
                yield
                with self._inside():
                    self._response = await inner.get_final_response()
        finally:
            _drop_if_unstarted(getattr(inner, "_stream_source", None))  # `close` leaves it

    @contextmanager
    def _inside(self) -> Iterator[None]:
        with self._frame.in_control().agent.inside(), self._frame.entered():
            yield

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        state, frame, error = self._caller.state, None, None
        try:
            if self._alone:
                state.open()
                state.run.notice(messages_in(self._messages), MESSAGES)
            agent = await state.run.astart_agent(self._name, span=self._span, **self._arrival)
            visit = AgentFrameworkVisit(agent, self._session, self._hands_off)
            frame = self._frame = AgentFrameworkFrame(state, under=agent, visit=visit)
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            if frame is not None:
                frame.ended = True
                self._end(frame.in_control(), error)
            if self._alone:
                state.close(error)

    def _end(self, visit: AgentFrameworkVisit, error: BaseException | None) -> None:
        if not self._aside:
            self._caller.last = visit
        response = self._response
        visit.answer = response.text if response else ""
        if response and response.user_input_requests and self._caller.visit is None:
            self._caller.state.keep_open(self._span)  # it is still in control at the pause
        else:
            visit.agent.end(error)


def _drop_if_unstarted(pending: object) -> None:
    """A refused agent's coroutine never runs, and Python would warn of that."""
    if inspect.iscoroutine(pending):
        pending.close()
