"""Reports each run of an agent."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

from agent_framework import (
    AgentExecutor,
    AgentResponse,
    BaseChatClient,
    Message,
    RawAgent,
    ResponseStream,
)
from agent_framework.observability import AgentTelemetryLayer

from hopguard import Violation
from hopguard.adapters import PatchedCall, arelay
from hopguard.adapters.agent_framework.answers import answers_in_text, as_agent_output
from hopguard.adapters.agent_framework.formats import MESSAGES
from hopguard.adapters.agent_framework.frames import (
    FRAMES,
    AgentEnding,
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
        caller.state.run.can_answer(answers_in_text(agent, call["options"]))
    if _is_or_wraps_a_client(agent.client):
        changes["client_kwargs"] = {**(call["client_kwargs"] or {}), OWN_CALL: True}
    guarded = _GuardedAgentCall(caller, agent, call["messages"], call["session"])
    result = call.proceed(**changes)
    return guarded.stream(result) if call["stream"] else guarded.answer(result)


def _is_or_wraps_a_client(client: object, depth: int = 3) -> bool:
    """Whether it is safe to pass `OWN_CALL`. Any other client might send it to its provider."""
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
        self._executor = caller.executor_of(agent)
        in_outermost = self._executor is not None and caller.workflow is caller.state.workflow
        self._ending = AgentEnding(self._alone or (in_outermost and answers_in_text(agent)))
        self._instead: Message | None = None  # the last answer, if a lone agent never said it
        self._arrival = caller.arrival(last_text(messages), by_handoff=self._hands_off)
        # An agent that middleware consults, such as a moderator, doesn't take over control.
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
                return self._conclude(self._response)
        except Violation:
            if self._instead is None:
                raise
            return AgentResponse(messages=[self._instead])
        finally:
            _drop_if_unstarted(pending)

    def stream(self, inner: ResponseStream[Any, Any]) -> ResponseStream[Any, Any]:
        updates = arelay(inner, step=self._inside, whole=self._streaming(inner))

        def final(_: object) -> Any:
            if self._instead is None:
                return inner.get_final_response()
            return AgentResponse(messages=[self._instead])

        return ResponseStream(self._or_answer(updates) if self._alone else updates, finalizer=final)

    async def _or_answer(self, updates: AsyncGenerator[Any, Any]) -> AsyncIterator[Any]:
        try:
            async with aclosing(updates):
                async for update in updates:
                    yield update
        except Violation:
            if self._instead is None:
                raise
            yield as_agent_output(self._instead, streaming=True)

    @asynccontextmanager
    async def _streaming(self, inner: ResponseStream[Any, Any]) -> AsyncIterator[None]:
        try:
            async with self._running(), inner:
                yield
                with self._inside():
                    self._response = await inner.get_final_response()
                self._conclude(self._response)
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
            visit = AgentFrameworkVisit(
                agent, self._session, _receivers(self._executor), self._ending
            )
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
                if isinstance(error, Violation):
                    self._instead = state.last_answer(error)
                state.close(error if self._instead is None else None)

    def _conclude(self, response: AgentResponse[Any]) -> AgentResponse[Any]:
        """Raise the stop, now that the history is saved, unless this answer ends the run."""
        state, executor, ending = self._caller.state, self._executor, self._ending
        if not ending.reached:
            if self._alone:
                state.run.check()
            return response
        if executor is not None:
            self._caller.unsent.append((executor, ending.unsent))
        if not (ending.says_answer and state.last_answer() is not None):
            state.run.check()
        elif executor is not None:
            self._give_the_user_the_turn(executor)
        return response

    def _give_the_user_the_turn(self, executor: Any) -> None:
        """Let a handoff executor ask for the next message, as it does after any other answer."""
        state = self._caller.state
        is_shown = state.workflow is not None and state.workflow.is_terminal_executor(executor.id)
        if not (is_shown and is_a(executor, "HandoffAgentExecutor")):
            state.run.check()
        state.agent_answers = True
        # Private: an autonomous agent would be run again, and nothing public ends its turns.
        executor._autonomous_mode_turns = executor._autonomous_mode_turn_limit

    def _end(self, visit: AgentFrameworkVisit, error: BaseException | None) -> None:
        if not self._aside:
            self._caller.last = visit
        response = self._response
        visit.answer = response.text if response else ""
        if response and response.user_input_requests and self._caller.visit is None:
            self._caller.state.keep_open(self._span)  # it is still in control at the pause
        else:
            visit.agent.end(error)


def _receivers(executor: AgentExecutor | None) -> list[str] | None:
    """Return a handoff executor's targets, from a private field: its tools alter the names."""
    handing: Any = executor
    return sorted(handing._handoff_targets) if is_a(executor, "HandoffAgentExecutor") else None


def _drop_if_unstarted(pending: object) -> None:
    """Close a refused agent's coroutine, or Python would warn that it was never awaited."""
    if inspect.iscoroutine(pending):
        pending.close()
