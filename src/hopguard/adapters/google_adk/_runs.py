"""One call of a runner, as one request."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import closing, contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.apps import App
from google.adk.events import Event
from google.adk.events._rewind_events import get_active_events  # nothing public applies rewinds
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from opentelemetry import trace

from hopguard import Guard, Violation
from hopguard.adapters import Run, cannot_guard, current_tools, holding
from hopguard.adapters.google_adk._here import HERE, Here, within
from hopguard.adapters.google_adk._lines import Line
from hopguard.adapters.google_adk._models import is_answer, text_of


class Guarded(BasePlugin):
    """Marks a runner or an app. Being a plugin, it goes along wherever ADK copies those."""

    def __init__(self, guard: Guard) -> None:
        super().__init__("hopguard")
        self.guard = guard


def guard_of(obj: Runner | App) -> Guard | None:
    plugins = obj.plugins if isinstance(obj, App) else obj.plugin_manager.plugins + obj.app.plugins
    return next((plugin.guard for plugin in plugins if isinstance(plugin, Guarded)), None)


class Invocation:
    """Made where the runner is called, and opened once ADK has stored the user's message."""

    def __init__(self, runner: Runner, guard: Guard, options: dict[str, Any]) -> None:
        message = options.get("new_message")
        self.runner = runner
        self.guard = guard
        self.closed = False
        self.span: trace.Span | None = None
        self.seen: set[str] = set()
        """The events that an agent has reported. They pass through its callers too."""
        self.key: tuple[str, ...] = ()
        self._text = text_of(message)
        self._resumes = message is None or is_answer(message)
        self._run = Run(guard, self._text, conversation_id=options.get("session_id"))
        self._picked = any(tool.agent.run.guard is guard for tool in current_tools())
        self._here: Here | None = None

    def open(self, ctx: InvocationContext) -> None:
        session = ctx.session
        *earlier, text = _user_turns(ctx) or [text_of(ctx.user_content)]
        self.key = (session.app_name, session.user_id, session.id, ctx.invocation_id)
        # A plugin may have rewritten the message, say to redact it. The stored one is the request.
        if self._resumes or text != self._text:
            resume = self.key if self._resumes else None
            self._run = Run(self.guard, text, conversation_id=session.id, resume=resume)
        self._run.state = self
        self._run.open(self.span, hold=True)
        self._here = Here(Line(self._run, task=text, said=text, picked=self._picked))
        HERE.set(self._here)  # until the end of this step; `enter` sets it for the others
        self._run.recall(earlier)

    @contextmanager
    def enter(self) -> Iterator[None]:
        with holding(_INVOCATION, self), holding(HERE, self._here):
            yield

    def close(self, error: BaseException | None) -> None:
        self.closed = True
        self._run.close(error)

    def check(self) -> None:
        if self._here is not None:
            self._run.check()


class Stream(AsyncGenerator[Event, None]):
    """A run's events.

    Callers often drop the stream at the final response. Being no generator itself, this then
    leaves ADK's own to be finalised just as it is without a guard.
    """

    def __init__(self, invocation: Invocation, events: AsyncGenerator[Event, None]) -> None:
        self._invocation = invocation
        self._events = events

    async def asend(self, value: None) -> Event:
        with self._invocation.enter():
            event = await self._events.asend(value)
        try:
            # ADK first reports an exception as a final response, where a caller may stop reading.
            self._invocation.check()
        except Violation:
            await self.aclose()
            raise
        return event

    async def athrow(self, *error: Any) -> Event:
        with self._invocation.enter():
            return await self._events.athrow(*error)

    async def aclose(self) -> None:
        with self._invocation.enter():
            await self._events.aclose()


_INVOCATION: ContextVar[Invocation | None] = ContextVar("hopguard.invocation", default=None)
_FROM_SYNC: ContextVar[Invocation | None] = ContextVar("hopguard.from_sync", default=None)


def _user_turns(ctx: InvocationContext) -> list[str]:
    """Return what the user has said, up to the message that started this invocation."""
    events = [
        event
        for event in get_active_events(ctx.session.events)
        if event.author == "user" and event.content and not is_answer(event.content)
    ]
    own = [n for n, event in enumerate(events, 1) if event.invocation_id == ctx.invocation_id]
    return [text_of(event.content) for event in events[: own[-1] if own else None]]


def _guard_for(runner: Runner) -> Guard | None:
    """A runner that is called inside a guarded run, as AgentTool's is, comes under its guard."""
    outer = _INVOCATION.get()
    return guard_of(runner) or (outer.guard if outer and not outer.closed else None)


def run(original: Any, runner: Runner, /, *args: Any, **kwargs: Any) -> Any:
    """``Runner.run`` calls ``run_async`` on a thread of its own, but belongs to this one."""
    events = original(runner, *args, **kwargs)
    if (guard := _guard_for(runner)) is None:
        return events
    invocation, context = Invocation(runner, guard, kwargs), copy_context()
    context.run(_FROM_SYNC.set, invocation)
    return _started_in(context, events)


def _started_in(context: Context, events: Generator[Event, None, None]) -> Iterator[Event]:
    with closing(events):
        if (first := context.run(next, events, None)) is not None:
            yield first
            yield from events


def run_async(original: Any, runner: Runner, /, *args: Any, **kwargs: Any) -> Any:
    events = original(runner, *args, **kwargs)
    if (invocation := _FROM_SYNC.get()) is not None and invocation.runner is runner:
        _FROM_SYNC.set(None)
        return Stream(invocation, events)
    if (guard := _guard_for(runner)) is not None:
        return Stream(Invocation(runner, guard, kwargs), events)
    return _apart(events)


def run_live(original: Any, runner: Runner, /, *args: Any, **kwargs: Any) -> Any:
    if (guard := _guard_for(runner)) is not None:
        cannot_guard(
            guard,
            "hopguard can't guard Runner.run_live: a live connection has no one request to count "
            "hops for. Give it a Runner that is not instrumented.",
        )
    return _apart(original(runner, *args, **kwargs))


def _apart(events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    """Keep an unguarded run out of a finished one, whose context its task may have inherited."""

    @contextmanager
    def outside() -> Iterator[None]:
        with holding(_INVOCATION, None), holding(HERE, None):
            yield

    return events if _INVOCATION.get() is None else within(outside, events)


async def before_run(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (invocation := _INVOCATION.get()) is not None:
        invocation.open(kwargs["invocation_context"])
    return await original(*args, **kwargs)


@contextmanager
def workflow_span(original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    invocation = _INVOCATION.get()
    with original(*args, **kwargs) as scope:
        if invocation is None:
            yield scope
            return
        invocation.span = trace.get_current_span(scope[0])
        try:
            yield scope
        except BaseException as error:
            invocation.close(error)
            raise
        invocation.close(None)
