"""An agent's start and end, and the transfers and pauses that its events announce."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from google.adk.agents import (
    BaseAgent,
    InvocationContext,
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
)
from google.adk.events import Event
from google.adk.workflow import BaseNode
from opentelemetry import trace

from hopguard import ToolBlocked
from hopguard.adapters import AgentRun, ToolRun, holding
from hopguard.adapters.google_adk import _tools
from hopguard.adapters.google_adk._here import HERE, Here, within
from hopguard.adapters.google_adk._lines import Line, called
from hopguard.adapters.google_adk._models import text_of

Events = AsyncGenerator[Event, None]


class Activation:
    """One run of one of ADK's agents."""

    def __init__(self, agent: BaseAgent, ctx: InvocationContext, outer: Here) -> None:
        self._agent = agent
        self._ctx = ctx
        # Under a SequentialAgent and the like, a receiver runs inside its sender.
        home = outer.home
        self._line = home if home and home.senders.get(agent.name) else outer.line
        self._here = outer
        self._acting: AgentRun | None = None
        self._call: ToolRun | None = None
        self._said = ""
        self._passed = False

    async def run(self, lifecycle: Any, body: Any) -> Events:
        def guarded_body(ctx: InvocationContext) -> Events:
            return within(self._here.inside, body(ctx))

        try:
            await self._take_task()
        except ToolBlocked as error:
            ctx, name = self._ctx, self._agent.name
            answer = _tools.refusal(error)
            yield Event(invocation_id=ctx.invocation_id, author=name, output=answer)
            return
        async with aclosing(within(self._enter, lifecycle(self._ctx, guarded_body))) as events:
            async for event in events:
                try:
                    self._report(event)
                except Exception:
                    # Store what this turn's tools did, but not the transfer: ADK would take the
                    # user's next message to the receiver that was refused.
                    event.actions.transfer_to_agent = None
                    yield event
                    raise
                yield event

    @contextmanager
    def _enter(self) -> Iterator[None]:
        here = self._here if self._acting else Here(self._line)
        with holding(_ACTIVATION, self), here.inside():
            yield

    async def _take_task(self) -> None:
        """ADK runs a task-mode agent after its caller's turn, and not as the tool that it is."""
        if task := self._line.tasks.pop(self._agent.name, None):
            caller, arguments = task
            schema = _tools.schema_of_task(self._agent)
            self._call = await caller.acall_tool(self._agent.name, arguments, schema=schema)
            self._line = called(self._call, arguments)

    async def start(self, span: trace.Span) -> None:
        line, name = self._line, self._agent.name
        orders = isinstance(self._agent, (SequentialAgent, ParallelAgent, LoopAgent))
        if orders and not line.expects(name):
            self._here = Here(line)  # it only lays down steps, unless a model has picked it
            return
        self._acting = acting = await line.start(name, self._ctx.branch, span)
        self._here = Here(Line(line.run, acting, fixed=True), acting, home=line)

    def end(self, error: BaseException | None) -> None:
        if self._acting is not None:
            self._acting.end(error)
            if not self._passed:
                self._line.finished(self._acting, self._ctx.branch)
        if self._call is not None:
            self._call.end(error)

    def _report(self, event: Event) -> None:
        acting, run = self._acting, self._line.run
        if acting is None or event.author != self._agent.name or event.id in run.state.seen:
            return
        if not event.partial and (calls := event.get_function_calls()):
            self._said = text_of(event.content)
            tasks = {a.name for a in self._agent.sub_agents if getattr(a, "mode", None) == "task"}
            for call in calls:
                if call.name in tasks:
                    self._line.tasks[call.name] = acting, call.args or {}
        if event.long_running_tool_ids:
            run.pause(run.state.key)
        if receiver := event.actions.transfer_to_agent:
            run.state.seen.add(event.id)
            acting.hand_off(
                receiver,
                reachable=list(_names(self._agent.root_agent)),
                reason=event.actions.transfer_reason or "",
                task=self._said or text_of(event.content),
                context=self._here.context,
            )
            self._passed = True
            self._line.senders.setdefault(receiver, []).append(acting)


_ACTIVATION: ContextVar[Activation | None] = ContextVar("hopguard.activation", default=None)


def _names(agent: BaseAgent) -> Iterator[str]:
    yield agent.name
    for child in agent.sub_agents:
        yield from _names(child)


def lifecycle(
    original: Any, agent: BaseAgent, /, parent_context: InvocationContext, impl_fn: Any
) -> Any:
    if (here := HERE.get()) is None:
        return original(agent, parent_context, impl_fn)
    return Activation(agent, parent_context, here).run(partial(original, agent), impl_fn)


@asynccontextmanager
async def agent_span(original: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    activation = _ACTIVATION.get() if HERE.get() else None
    async with original(*args, **kwargs) as scope:
        if activation is None:
            yield scope
            return
        try:
            await activation.start(trace.get_current_span(scope.otel_context))
            yield scope
        except BaseException as error:
            activation.end(error)
            raise
        activation.end(None)


def node(original: Any, instance: BaseNode, /, *args: Any, **kwargs: Any) -> Any:
    """Put a Workflow's other nodes inside the request too."""
    here = HERE.get()
    if here is None or isinstance(instance, BaseAgent):
        return original(instance, *args, **kwargs)
    gated = _tools.gated_node(instance, here.line)
    return within(here.inside, original(gated, *args, **kwargs))
