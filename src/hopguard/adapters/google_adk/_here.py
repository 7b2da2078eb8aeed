"""How a hook finds its run and agent, and how ADK's generators are kept inside them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from opentelemetry import context as otel
from opentelemetry import trace

from hopguard import ConfigurationError
from hopguard.adapters import AgentRun, ToolRun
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

    def acting(self) -> AgentRun:
        if self.agent is None:
            raise ConfigurationError(
                "hopguard can't tell which agent is running. An ADK agent of your own must "
                "override _run_async_impl, not run_async."
            )
        return self.agent

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Enter the run, keeping what ADK carries in the trace context for its own metrics."""
        theirs = otel.get_current()
        with holding(HERE, self), self.line.run.inside(self.agent, self.tool):
            ours = {k: v for k, v in otel.get_current().items() if k.startswith("hopguard")}
            merged = otel.Context({**theirs, **ours})
            if self.agent or not trace.get_current_span(theirs).is_recording():
                merged = trace.set_span_in_context(trace.get_current_span(), merged)
            with _attached(merged):
                yield


HERE: ContextVar[Here | None] = ContextVar("hopguard.google_adk", default=None)


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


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
