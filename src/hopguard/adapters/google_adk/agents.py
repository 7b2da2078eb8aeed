"""An agent's start and end, and the transfers and pauses that its events announce."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, aclosing, asynccontextmanager
from typing import Any

from google.adk.agents import (
    BaseAgent,
    InvocationContext,
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
)
from google.adk.events import Event
from opentelemetry import trace

from hopguard import ToolBlocked
from hopguard.adapters import AgentRun, PatchedCall, ToolRun
from hopguard.adapters.google_adk.contents import text_of
from hopguard.adapters.google_adk.frames import AdkFrame, AdkPosition, Events, within
from hopguard.adapters.google_adk.lines import AgentLine, called
from hopguard.adapters.google_adk.tools import gated_node, refusal, schema_of_task


class AdkAgentState:
    """One run of one of ADK's agents."""

    def __init__(self, agent: BaseAgent, ctx: InvocationContext, outer: AdkPosition) -> None:
        self._agent = agent
        self._ctx = ctx
        # Under a SequentialAgent and the like, a receiver runs inside its sender.
        home = outer.home
        self._line = home if home and home.senders.get(agent.name) else outer.line
        self._position = outer
        self._acting: AgentRun | None = None
        self._call: ToolRun | None = None
        self._said = ""
        self._passed = False

    async def run(self, call: PatchedCall) -> Events:
        def guarded_body(ctx: InvocationContext) -> Events:
            return within(self._position.inside, call["impl_fn"](ctx))

        try:
            await self._take_task()
        except ToolBlocked as error:
            ctx, name = self._ctx, self._agent.name
            answer = refusal(error)
            yield Event(invocation_id=ctx.invocation_id, author=name, output=answer)
            return
        async with aclosing(within(self._enter, call.proceed(impl_fn=guarded_body))) as events:
            async for event in events:
                self._after_model(event)
                self._line.run.state.edits.note_on(event)
                try:
                    self._report(event)
                except Exception:
                    # Store what this turn's tools did, but not the transfer: ADK would take the
                    # user's next message to the receiver that was refused.
                    event.actions.transfer_to_agent = None
                    yield event
                    raise
                yield event

    def _enter(self) -> AbstractContextManager[None]:
        position = self._position if self._acting else AdkPosition(self._line)
        return position.inside(self._block)

    @asynccontextmanager
    async def _block(self, span: trace.Span) -> AsyncIterator[None]:
        try:
            await self._start(span)
            yield
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    async def _take_task(self) -> None:
        """ADK runs a task-mode agent after its caller's turn, and not as the tool that it is."""
        if task := self._line.tasks.pop(self._agent.name, None):
            caller, arguments = task
            schema = schema_of_task(self._agent)
            self._call = await caller.acall_tool(self._agent.name, arguments, schema=schema)
            self._line = called(self._call, arguments)

    async def _start(self, span: trace.Span) -> None:
        line, name = self._line, self._agent.name
        orders = isinstance(self._agent, (SequentialAgent, ParallelAgent, LoopAgent))
        if orders and not line.expects(name):
            self._position = AdkPosition(
                line
            )  # it only lays down steps, unless a model has picked it
            return
        self._acting = acting = await line.start(name, self._ctx.branch, span)
        self._position = AdkPosition(AgentLine(line.run, acting, fixed=True), acting, home=line)

    def _end(self, error: BaseException | None) -> None:
        if self._acting is not None:
            self._acting.end(error)
            if not self._passed:
                self._line.finished(self._acting, self._ctx.branch)
        if self._call is not None:
            self._call.end(error)

    def _after_model(self, event: Event) -> None:
        """Catch a transfer tool that the model made up, before ADK stores the call."""
        acting, offered = self._acting, self._position.offered
        if acting is None or event.author != self._agent.name or event.partial:
            return
        if "transfer_to_agent" in offered and (calls := event.get_function_calls()):
            acting.after_model(
                [call.name or "" for call in calls],
                offered=offered,
                receivers=list(_names(self._agent.root_agent)),
                text=text_of(event.content),
            )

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
            run.pause(run.state.pause_key)
        if receiver := event.actions.transfer_to_agent:
            run.state.seen.add(event.id)
            acting.hand_off(
                receiver,
                reachable=list(_names(self._agent.root_agent)),
                reason=event.actions.transfer_reason or "",
                task=self._said or text_of(event.content),
                context=self._position.context,
            )
            self._passed = True
            self._line.senders.setdefault(receiver, []).append(acting)


def _names(agent: BaseAgent) -> Iterator[str]:
    yield agent.name
    for child in agent.sub_agents:
        yield from _names(child)


def lifecycle(call: PatchedCall, frame: AdkFrame) -> Any:
    if (position := frame.position) is None:
        return call.proceed()
    return AdkAgentState(call.instance, call["parent_context"], position).run(call)


@asynccontextmanager
async def agent_span(call: PatchedCall, frame: AdkFrame) -> AsyncIterator[Any]:
    async with call.proceed() as scope:
        if frame.agent_block is None:
            yield scope
            return
        # Before 2.12 the scope has no context, and the span is the current one.
        async with frame.agent_block(trace.get_current_span(getattr(scope, "otel_context", None))):
            yield scope


def node(call: PatchedCall, frame: AdkFrame) -> Any:
    """Put a Workflow's other nodes inside the request too."""
    if (position := frame.position) is None or isinstance(call.instance, BaseAgent):
        return call.proceed()
    gated = gated_node(call.instance, position.line)
    return within(position.inside, call.original(gated, *call.args[1:], **call.kwargs))
