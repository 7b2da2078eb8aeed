"""The events that a run's caller reads, and how they end when the run is stopped."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Any

from google.adk.events import Event

from hopguard import Violation
from hopguard.adapters.google_adk.frames import FRAMES, AdkFrame, AdkRunState, Events


class AdkStream(AsyncGenerator[Event, None]):
    """A run's events.

    Callers often drop the stream at the final response. Unlike `arelay`, this is no generator, so
    the event loop then finalises ADK's own generators just as it does without a guard.
    """

    def __init__(self, state: AdkRunState, events: Events) -> None:
        state.streaming = True
        self._state = state
        self._frame = AdkFrame(state)
        self._events = events
        # A tracer's proxy, such as OpenInference's, opens its span only in `__aiter__`.
        self._reading: AsyncIterator[Event] = aiter(events)
        self._last: deque[Event] | None = None  # what is left to read, once the run has stopped

    async def asend(self, value: None) -> Event:
        if self._last is None:
            with FRAMES.at(self._frame):
                if (event := await self._next()) is not None:
                    return event
        if not self._last:
            raise StopAsyncIteration
        return self._last.popleft()

    async def athrow(self, *error: Any) -> Event:
        self._drop_last()
        with FRAMES.at(self._frame):
            return await self._events.athrow(*error)

    async def aclose(self) -> None:
        self._drop_last()
        with FRAMES.at(self._frame):
            await self._events.aclose()

    def _drop_last(self) -> None:
        if self._last:
            self._last.clear()

    async def _next(self) -> Event | None:
        """Return ADK's next event, or end a stopped run.

        ADK first reports an exception as a final response, where a caller may stop reading. So
        after a stop this passes on no event, but it keeps reading until ADK's running tools have
        finished.
        """
        state, unread = self._state, []
        try:
            while True:
                state.holds_answer = False
                event = await anext(self._reading)
                state.read(event)
                if (stop := state.stopped) is not None:
                    unread.append(event)
                    if not state.ending.calls.busy:
                        break
                elif state.root is None or not state.ending.is_correction(event):
                    return event
        except Exception:
            if (stop := state.stopped) is None:
                raise
        await self._end(stop, unread)
        return None

    async def _end(self, stop: Violation, unread: list[Event]) -> None:
        ending, self._last = self._state.ending, deque()
        try:
            if not self._state.closed:
                ending.take_answer()
            added = await ending.store(stop)
        finally:
            with suppress(Violation):  # another branch has met the same stop
                await self._events.aclose()
        if ending.answer is None:
            raise stop
        # A front end that has shown a tool call waits for its result.
        self._last += filter(_is_about_tools, [*unread, *added])
        self._last += (event for event in added if not _has_tools(event))


def _has_tools(event: Event) -> bool:
    return bool(event.get_function_calls() or event.get_function_responses())


def _is_about_tools(event: Event) -> bool:
    return _has_tools(event) and not (event.partial or event.is_final_response())
