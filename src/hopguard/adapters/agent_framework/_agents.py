"""Reports each run of an agent."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from agent_framework import AgentResponse, BaseChatClient, RawAgent, ResponseStream
from agent_framework.observability import AgentTelemetryLayer

from hopguard.adapters.agent_framework._frames import (
    Frame,
    Visit,
    Watch,
    current_frame,
    framework_span,
    is_a,
)
from hopguard.adapters.agent_framework._messages import last_text, words_in
from hopguard.adapters.agent_framework._model import OWN_CALL


def run(
    original: Callable[..., Any], agent: RawAgent[Any], /, messages: Any = None, **call: Any
) -> Any:
    """The innermost ``run``: past the agent's middleware, and inside the framework's span."""
    caller = current_frame()
    if caller is None:
        return original(agent, messages, **call)
    if isinstance(agent.client, BaseChatClient):
        call["client_kwargs"] = {**(call.get("client_kwargs") or {}), OWN_CALL: True}
    turn = _Turn(caller, agent, messages, call.get("session"))
    if not call.get("stream"):
        return turn.answer(original(agent, messages, **call))
    stream = original(agent, messages, **call)
    return ResponseStream(turn.updates(stream), finalizer=lambda _: stream.get_final_response())


class _Turn:
    def __init__(self, caller: Frame, agent: RawAgent[Any], messages: Any, session: Any) -> None:
        self._alone = not caller.is_live
        if self._alone:  # the guard still holds, in a request of this agent's own
            caller = Frame(Watch(caller.watch.guard))
            caller.watch.prepare(words_in(messages))
        self._caller = caller
        self._name = agent.name or agent.id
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
            async with self._running() as frame:
                with _inside(frame):
                    self._response = await pending
                return self._response
        finally:
            _drop_if_unstarted(pending)

    async def updates(self, stream: ResponseStream[Any, Any]) -> AsyncIterator[Any]:
        try:
            async with self._running() as frame, stream:
                while True:
                    with _inside(frame):
                        update = await anext(stream, None)
                        if update is None:
                            self._response = await stream.get_final_response()
                            return
                    yield update
        finally:
            _drop_if_unstarted(getattr(stream, "_stream_source", None))  # `close` leaves it

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[Frame]:
        watch, frame, error = self._caller.watch, None, None
        try:
            if self._alone:
                watch.open()
            agent = await watch.run.astart_agent(self._name, span=self._span, **self._arrival)
            frame = Frame(watch, under=agent, visit=Visit(agent, self._session, self._hands_off))
            yield frame
        except BaseException as raised:
            error = raised
            raise
        finally:
            if frame is not None:
                frame.ended = True
                self._end(frame.in_control(), error)
            if self._alone:
                watch.close(error)

    def _end(self, visit: Visit, error: BaseException | None) -> None:
        if not self._aside:
            self._caller.last = visit
        response = self._response
        visit.answer = response.text if response else ""
        if response and response.user_input_requests and self._caller.visit is None:
            self._caller.watch.keep_open(self._span)  # it is still in control at the pause
        else:
            visit.agent.end(error)


def _drop_if_unstarted(pending: object) -> None:
    """A refused agent's coroutine never runs, and Python would warn of that."""
    if inspect.iscoroutine(pending):
        pending.close()


@contextmanager
def _inside(frame: Frame) -> Iterator[None]:
    with frame.in_control().agent.inside(), frame.entered():
        yield
