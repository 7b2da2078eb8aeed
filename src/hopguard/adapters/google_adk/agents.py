"""An agent's start and end, and the transfers and pauses that its events announce."""

from __future__ import annotations

from collections.abc import AsyncIterator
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
from google.adk.workflow._errors import NodeInterruptedError
from opentelemetry import trace

from hopguard import Violation
from hopguard.adapters import AgentRun, PatchedCall, ToolRun, declare_control_flow
from hopguard.adapters.google_adk.calls import refusal
from hopguard.adapters.google_adk.contents import text_of
from hopguard.adapters.google_adk.envelopes import mention_unsent_envelope
from hopguard.adapters.google_adk.frames import AdkFrame, AdkPosition, AdkRunState, Events, within
from hopguard.adapters.google_adk.lines import AgentLine
from hopguard.adapters.google_adk.tools import call_task, for_the_model, gated_node
from hopguard.adapters.google_adk.transfers import receivers, take_back

declare_control_flow(NodeInterruptedError)


class AdkAgentState:
    """One run of one of ADK's agents."""

    def __init__(self, agent: BaseAgent, ctx: InvocationContext, outer: AdkPosition) -> None:
        self._agent = agent
        self._ctx = ctx
        # Under a SequentialAgent and the like, a receiver runs inside its sender.
        home = outer.home
        self._line = home if home and home.senders.get(agent.name) else outer.line
        self._outer_line = outer.line
        self._position = outer
        self._acting: AgentRun | None = None
        self._call: ToolRun | None = None
        self._passed = self._is_task = False
        self._state: AdkRunState = outer.line.run.state

    async def run(self, call: PatchedCall) -> Events:
        def guarded_body(ctx: InvocationContext) -> Events:
            return within(self._position.inside, call["impl_fn"](ctx))

        try:
            await self._take_task()
            events = within(self._enter, call.proceed(impl_fn=guarded_body))
            async with aclosing(events):
                async for event in events:
                    self._state.edits.note_on(event)
                    try:
                        self._report(event)
                    except Exception:
                        # Yield the event so that ADK stores the tools' results, but drop the
                        # transfer. Otherwise ADK would send the user's next message to the refused
                        # receiver.
                        event.actions.transfer_to_agent = None
                        yield event
                        raise
                    yield event
        except Exception as error:
            if not self._becomes_a_result(error):
                async for event in self._state.ending.before_raising(error, self._agent.name):
                    yield event
                raise

    def _becomes_a_result(self, error: Exception) -> bool:
        """Whether ``error`` goes to the calling model as a tool result, since this agent is a tool.

        If a task-mode agent was refused, this also saves the refusal for `_or_refusal`.
        """
        line, name = self._line, self._agent.name
        if not self._is_task:
            return line.wraps == name and for_the_model(error, line.run) is not None
        if self._acting is None and isinstance(error, Violation) and not line.run.stopped:
            self._outer_line.refused_tasks[name] = error
            return True
        return False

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
        """If this run is a call of a task-mode agent, put that call through the gate.

        The model calls such an agent as a tool, but ADK runs it after the caller's turn.
        """
        if waiting := self._line.tasks.get(self._agent.name):
            caller, arguments = waiting.pop(0)
            self._is_task = True
            self._call, self._line = await call_task(caller, self._agent, arguments)

    async def _start(self, span: trace.Span) -> None:
        line, name = self._line, self._agent.name
        orders = isinstance(self._agent, (SequentialAgent, ParallelAgent, LoopAgent))
        if orders and not line.expects(name):
            self._position = AdkPosition(
                line
            )  # this agent only orders its steps, so it counts only if a model picked it
            return
        self._acting = acting = await line.start(name, self._ctx.branch, span)
        self._position = AdkPosition(AgentLine(line.run, acting, fixed=True), acting, home=line)
        ending = self._state.ending
        if not (ending.calls.inside_one or isinstance(line.under, ToolRun)):
            ending.in_control(self._agent, is_step=line.under is not None)

    def _end(self, error: BaseException | None) -> None:
        self._line.error = error
        mention_unsent_envelope(self._state.guard, self._agent)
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
            self._position.said = text_of(event.content)
            self._position.transfers.clear()
            tasks = {a.name for a in self._agent.sub_agents if getattr(a, "mode", None) == "task"}
            for call in calls:
                if call.name in tasks:
                    self._line.tasks.setdefault(call.name, []).append((acting, call.args or {}))
        if event.long_running_tool_ids:
            run.pause(run.state.pause_key)
        if receiver := event.actions.transfer_to_agent:
            run.state.seen.add(event.id)
            self._hand_off(acting, receiver, event)

    def _hand_off(self, acting: AgentRun, receiver: str, event: Event) -> None:
        position = self._position
        calls = position.transfers & {result.id for result in event.get_function_responses()}
        try:
            acting.hand_off(
                receiver,
                reachable=receivers(self._agent, receiver),
                reason=event.actions.transfer_reason or "",
                task=position.said or text_of(event.content),
                context=position.context,
                picked=bool(calls),
            )
        except Violation as error:
            take_back(event, calls, error)
            if error.outcome != "corrected":
                raise
            position.context = {}
            return
        self._passed = True
        self._line.senders.setdefault(receiver, []).append(acting)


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


async def _or_refusal(call: PatchedCall, line: AgentLine) -> Events:
    """Run a task-mode agent. Yield any refusal here, where no ``output_schema`` can reject it."""
    async with aclosing(call.proceed()) as events:
        async for event in events:
            yield event
    if error := line.refused_tasks.pop(call.instance.name, None):
        yield Event(output=refusal(error))


def node(call: PatchedCall, frame: AdkFrame) -> Any:
    """Run a Workflow's non-agent nodes, such as functions and tools, inside the request too."""
    if (position := frame.position) is None:
        return call.proceed()
    if isinstance(call.instance, BaseAgent):
        is_task = position.line.tasks.get(call.instance.name)
        return _or_refusal(call, position.line) if is_task else call.proceed()
    gated = gated_node(call.instance, position.line)

    async def events() -> Events:
        try:
            position.line.run.check()
            async with aclosing(call.original(gated, *call.args[1:], **call.kwargs)) as its_own:
                async for event in its_own:
                    if event.long_running_tool_ids:  # such as a RequestInput
                        position.line.run.pause(frame.state.pause_key)
                    yield event
        except Exception as error:
            async for event in frame.state.ending.before_raising(error, gated.name):
                yield event
            raise

    return within(position.inside, events())
