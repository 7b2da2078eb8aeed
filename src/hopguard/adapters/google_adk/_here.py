"""How a hook finds its run and agent, and how ADK's generators are kept inside them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from opentelemetry import context as otel
from opentelemetry import trace

from hopguard.adapters import AgentRun, ToolRun, cannot_guard, holding
from hopguard.adapters.google_adk._lines import Line

T = TypeVar("T")


@dataclass
class Here:
    line: Line
    """The line of an agent that starts here."""
    agent: AgentRun | None = None
    tool: ToolRun | None = None
    home: Line | None = None
    """The line that ``agent`` itself is on."""
    context: dict[str, Any] = field(default_factory=dict)
    """The arguments of the agent's own tool that asked for a transfer."""

    def acting(self) -> AgentRun | None:
        """Return the agent whose model or tool is called here. Only observing lets it be None."""
        if self.agent is None:
            cannot_guard(
                self.line.run.guard,
                "hopguard can't tell which agent is running. An ADK agent of your own must "
                "override _run_async_impl, not run_async.",
            )
        return self.agent

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Enter the run. Outside any agent, ADK's own span stays the parent of what follows."""
        theirs = trace.get_current_span()
        span = theirs if self.agent is None and theirs.is_recording() else None
        with holding(HERE, self), self.line.run.inside(self.agent, self.tool, span):
            yield


HERE: ContextVar[Here | None] = ContextVar("hopguard.google_adk", default=None)


@contextmanager
def _attached(context: otel.Context) -> Iterator[None]:
    token = otel.attach(context)
    try:
        yield
    finally:
        otel.detach(token)


async def within(
    enter: Callable[[], AbstractContextManager[Any]], events: AsyncGenerator[T, None]
) -> AsyncGenerator[T, None]:
    """Run each step of ``events`` in a block of its own, so that its consumer is never inside."""
    left: otel.Context | None = None  # the generator may hold a span open across its yields

    async def step(pending: Callable[[], Awaitable[Any]]) -> Any:
        nonlocal left
        with enter(), _attached(otel.get_current() if left is None else left):
            try:
                return await pending()
            finally:
                left = otel.get_current()

    try:
        while True:
            try:
                event = await step(events.__anext__)
            except StopAsyncIteration:
                return
            yield event
    finally:
        await step(events.aclose)
