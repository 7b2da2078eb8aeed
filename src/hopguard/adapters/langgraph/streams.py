"""What happens before a graph's stream, at each of its chunks, and after it."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from typing import Any

from langgraph.errors import GraphBubbleUp, GraphInterrupt

from hopguard import Violation
from hopguard.adapters import declare_control_flow
from hopguard.adapters.langgraph import middleware, words
from hopguard.adapters.langgraph.agents import GraphRun
from hopguard.adapters.langgraph.state import load_seats, save_seats
from hopguard.adapters.langgraph.sync import now
from hopguard.adapters.langgraph.threads import CheckpointThread

_logger = logging.getLogger("hopguard")

declare_control_flow(GraphBubbleUp)


class GraphStream:
    """The block around one graph's stream, which is entered with ``with`` or ``async with``."""

    def __init__(self, level: GraphRun) -> None:
        self.level = level

    def __enter__(self) -> None:
        now(self._enter(True))

    async def __aenter__(self) -> None:
        await self._enter(False)

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._finish(error)

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._finish(error)

    def before_chunk(self, _: Any) -> None:
        """Called just before the stream's reader gets a chunk."""

    async def _enter(self, blocking: bool) -> None:
        try:
            await self._begin(blocking)
        except BaseException as error:
            self._finish(error)
            raise

    async def _begin(self, blocking: bool) -> None:
        with self.level.state.lock if blocking else nullcontext():
            await self.level.begin(blocking)
            if self.level.member is not None:
                middleware.screen(self.level.member.agent, self.level.graph)

    def _finish(self, error: BaseException | None) -> None:
        level, interrupted = self.level, isinstance(error, GraphInterrupt)
        if interrupted:
            level.note_waiting()
        if level.inline or not interrupted:  # a delegate that is paused is still running
            level.finish(None if isinstance(error, GraphBubbleUp) else error)


class OutermostGraphStream(GraphStream):
    """The block around the outermost graph's stream, which also reads the thread and saves pauses.

    ``new`` is the user's turns in the input, or ``None`` if the run resumes.
    """

    def __init__(self, level: GraphRun, thread: CheckpointThread, new: list[str] | None) -> None:
        super().__init__(level)
        self._thread = thread
        self._new = new

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        now(self._leave(error, True))

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        await self._leave(error, False)

    async def _leave(self, error: BaseException | None, blocking: bool) -> None:
        run = self.level.state.run
        try:
            if self._thread.stored and run.guard.mode == "enforce":
                await self._thread.keep_edits(run.edits(), blocking)
        except Exception as failure:  # the run's own result or error matters more
            _logger.warning(
                "Guard %r could not note the app's edits of the user's words in the thread (%s). "
                "Another process may restore them unedited.",
                run.guard.name,
                type(failure).__name__,
            )
        finally:
            self._finish(error)

    def before_chunk(self, _: Any) -> None:
        self._keep_pause()  # a reader may resume without finishing this stream

    async def _begin(self, blocking: bool) -> None:
        if self._new is not None and self._thread.stored:
            self._thread.keep_seats(self.level.task, None)
            turns = words.extend(await self._thread.turns(blocking), self._new, self._thread.edits)
            self.level.state.run.recall(turns[:-1])
        if (note := self.level.state.run.pause_note) is not None:
            self.level.state.seats = load_seats(note)  # another process may have gone further
        self.level.state.run.recall_edits(self._thread.edits)
        try:
            await super()._begin(blocking)
        except Violation:
            # If a closing step is due, don't raise: the graph stores its input, then runs the step.
            if not self.level.state.closes_steps():
                raise

    def _keep_pause(self) -> None:
        state, thread = self.level.state, self._thread
        if state.paused and thread.stored and self.level.steps.closing is None:
            state.run.pause(
                thread.key, stored_text=thread.last_input_text, note=save_seats(state.waiting)
            )
            thread.keep_seats(self.level.task, dict(state.waiting))

    def _finish(self, error: BaseException | None) -> None:
        state = self.level.state
        if error is None or isinstance(error, (GraphInterrupt, GeneratorExit)):
            self.level.note_waiting()
        self._keep_pause()
        state.open = False
        if state.latest is None and not state.paused:
            _logger.warning(
                "Guard %r saw no agent in this graph's run, so no hop was counted. If its nodes "
                "call a provider's SDK directly, list their names in Guard(agents=[...]).",
                state.run.guard.name,
            )
        if isinstance(error, GraphBubbleUp):  # not a failure: it is for an unguarded parent graph
            state.run.close()
