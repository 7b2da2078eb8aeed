"""Stepping through a graph's own stream, and tidying up after it."""

from __future__ import annotations

import logging
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing
from typing import Any

from langgraph.errors import GraphBubbleUp, GraphInterrupt

from hopguard.adapters.langgraph import _words
from hopguard.adapters.langgraph._flow import Level
from hopguard.adapters.langgraph._sync import now
from hopguard.adapters.langgraph._threads import Attachment, Thread
from hopguard.adapters.langgraph._watch import Watch, at

_DONE: Any = object()
_logger = logging.getLogger("hopguard")


class Request:
    """What only the outermost graph does: reading its thread, and keeping a pause."""

    def __init__(
        self, attached: Attachment, thread: Thread, watch: Watch, new: list[str] | None
    ) -> None:
        self._attached = attached
        self._thread = thread
        self._watch = watch
        self._new = new

    async def begin(self, blocking: bool) -> None:
        if self._new is not None and self._thread.stored:
            self._attached.seats.put(self._thread.key, None)
            turns = _words.extend(await self._thread.turns(blocking), self._new)
            self._watch.run.recall(turns[:-1])

    def keep_pause(self) -> None:
        watch, thread = self._watch, self._thread
        if watch.paused and thread.stored:
            watch.run.pause(thread.key)
            self._attached.seats.put(thread.key, dict(watch.waiting))

    def finish(self, error: BaseException | None) -> None:
        watch = self._watch
        self.keep_pause()
        watch.open = False
        if watch.latest is None and not watch.paused:
            _logger.warning(
                "Guard %r saw no agent in this graph's run, so no hop was counted. If its nodes "
                "call a provider's SDK directly, list their names in Guard(agents=[...]).",
                watch.run.guard.name,
            )
        if isinstance(error, GraphBubbleUp):  # meant for an unguarded graph above, and no failure
            watch.run.close()


def steps(
    level: Level | None, chunks: Callable[[], Any], request: Request | None
) -> Generator[Any, None, None]:
    """The graph's tasks find ``level``, and the stream's reader doesn't."""
    stream, error = chunks(), None
    try:
        if request is not None:
            now(request.begin(True))
        if level is not None:
            with level.watch.lock:
                now(level.begin(True))
        while True:
            with at(level):
                chunk = next(stream, _DONE)
            if chunk is _DONE:
                break
            if request is not None:
                request.keep_pause()  # a reader may resume without finishing this stream
            yield chunk
    except BaseException as raised:
        error = raised
        raise
    finally:
        try:
            with at(level):
                stream.close()
        finally:
            _finish(level, request, error)


async def asteps(
    level: Level | None, chunks: Callable[[], Any], request: Request | None
) -> AsyncGenerator[Any, None]:
    stream, error, step = chunks(), None, _first_step
    try:
        if request is not None:
            await request.begin(False)
        if level is not None:
            await level.begin(False)
        while True:
            with at(level):
                chunk = await step(stream)
            if chunk is _DONE:
                break
            if request is not None:
                request.keep_pause()
            step = _next_step
            yield chunk
    except BaseException as raised:
        error = raised
        raise
    finally:
        try:
            with at(level):
                await stream.aclose()
        finally:
            _finish(level, request, error)


async def once_open(opening: Callable[[], Awaitable[Any]]) -> AsyncGenerator[Any, None]:
    """Relay a stream that can be made only after a wait."""
    async with aclosing(await opening()) as stream:
        step = _first_step
        while (chunk := await step(stream)) is not _DONE:
            step = _next_step
            yield chunk


async def _next_step(stream: AsyncGenerator[Any, None]) -> Any:
    return await anext(stream, _DONE)


def _first_step(stream: AsyncGenerator[Any, None]) -> Any:
    """Keep the event loop from closing an abandoned stream at the same time as its wrapper does."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return anext(stream, _DONE)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _finish(level: Level | None, request: Request | None, error: BaseException | None) -> None:
    if level is None:
        return
    interrupted = isinstance(error, GraphInterrupt)
    if interrupted or (request and (error is None or isinstance(error, GeneratorExit))):
        level.note_waiting()
    if request is not None:
        request.finish(error)
    elif level.inline or not interrupted:  # a delegate that is paused is still running
        level.finish(None if isinstance(error, GraphBubbleUp) else error)
