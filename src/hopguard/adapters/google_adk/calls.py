"""Tracks a run's tool calls, so that a stop interrupts none and leaves none without a result."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from google.adk.agents.llm.task import _finish_task_tool as tasks
from google.adk.events import Event
from google.genai import types

from hopguard import Violation
from hopguard.adapters import holding, result_for

_INSIDE: ContextVar[ToolCalls | None] = ContextVar("hopguard_adk_calls", default=None)


class ToolCalls:
    def __init__(self) -> None:
        self.unstored: dict[str | None, Event] = {}
        """By call ID, the results that ADK holds back until all the calls of their turn end."""
        self._running: set[asyncio.Event] = set()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def inside_one(self) -> bool:
        return _INSIDE.get() is self

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running.add(ended := asyncio.Event())
        try:
            with holding(_INSIDE, self):
                yield
        finally:
            self._running.remove(ended)
            ended.set()

    async def wait(self) -> None:
        while self._running:
            await next(iter(self._running)).wait()

    def stored(self, event: Event) -> None:
        for response in event.get_function_responses():
            self.unstored.pop(response.id, None)

    def missing_results(self, events: list[Event], stop: Violation) -> Iterator[Event]:
        """Answer each call among an invocation's stored ``events`` that has no result."""
        answered = {result.id for event in events for result in event.get_function_responses()}
        for event in events:
            for call in event.get_function_calls():
                if call.id in answered:
                    continue
                # A task-mode agent's events have the ID of its call as their scope.
                if task := [
                    e for e in events if e.isolation_scope and e.isolation_scope == call.id
                ]:
                    yield from _end_task(task[0])
                result = self.unstored.get(call.id) or _beside(event, _result(call, refusal(stop)))
                result.isolation_scope = event.isolation_scope
                result.actions.transfer_to_agent = None
                yield result


def refusal(error: Violation) -> dict[str, Any]:
    return {"error": result_for(error)}


def refused(call: types.FunctionCall, error: Violation) -> types.Content:
    return _result(call, refusal(error))


def _result(call: types.FunctionCall, response: dict[str, Any]) -> types.Content:
    result = types.FunctionResponse(id=call.id, name=call.name, response=response)
    return types.Content(role="user", parts=[types.Part(function_response=result)])


def _end_task(first: Event) -> Iterator[Event]:
    """Yield the events that finish a task-mode agent's task with an error.

    Until the task has finished, ADK shows the user's next message only to that agent.
    """
    call = types.FunctionCall(id=f"adk-{Event.new_id()}", name=tasks.FINISH_TASK_TOOL_NAME, args={})
    yield _beside(first, types.Content(role="model", parts=[types.Part(function_call=call)]))
    yield _beside(first, _result(call, {"result": tasks.FINISH_TASK_ERROR_RESULT}))


def _beside(event: Event, content: types.Content) -> Event:
    return Event(
        invocation_id=event.invocation_id,
        author=event.author,
        branch=event.branch,
        isolation_scope=event.isolation_scope,
        content=content,
    )
