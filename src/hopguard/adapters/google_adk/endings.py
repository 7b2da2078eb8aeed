"""Ends a stopped run: completes its stored conversation, and adds the guard's last answer."""

from __future__ import annotations

from collections.abc import AsyncIterator

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent, ParallelAgent
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.workflow import BaseNode, Workflow
from google.genai import types

from hopguard import Violation
from hopguard.adapters import Run, violation_in
from hopguard.adapters.google_adk.calls import ToolCalls


class AdkEnding:
    """Ends one run if it is stopped.

    The last answer is added outside every agent, so no ``output_key`` or later step receives it.
    """

    def __init__(self, run: Run, runner: Runner, ctx: InvocationContext) -> None:
        self.calls = ToolCalls()
        self.answer: str | None = None
        self._corrections: set[str] = set()  # the texts of corrections raised through ADK
        self._run = run
        self._runner = runner
        self._ctx = ctx
        self._author = (ctx.agent or runner.agent).name
        run.can_answer(_gives_text(runner.agent))

    def in_control(self, agent: BaseAgent, *, is_step: bool) -> None:
        """Make ``agent`` the last answer's author, to whom ADK sends the user's next message."""
        self._author = agent.name
        if not is_step and isinstance(self._runner.agent, LlmAgent):
            self._run.can_answer(_gives_text(agent))

    def take_answer(self, error: BaseException | None = None) -> bool:
        """Say whether the run has been stopped, and is to end with the last answer."""
        self.answer = self._run.last_answer(error)
        return self.answer is not None

    async def before_raising(self, error: Exception, author: str) -> AsyncIterator[Event]:
        """Call when ``error`` is about to leave an agent or a node, and yield what this yields.

        ADK cancels the other branches at an error, so a stop first waits for their tools. ADK also
        stores the error's text. So if there is a last answer, this yields an empty event, at which
        the stream ends the run before ADK sees the error.
        """
        if (violation := violation_in(error)) is None:
            return
        if violation.outcome == "corrected":
            self._corrections.add(str(error))
        if self.calls.inside_one:
            return
        answers = self.take_answer(error)
        if self._run.stopped is not None:
            await self.calls.wait()
        if answers:
            yield Event(invocation_id=self._ctx.invocation_id, author=author)

    def is_correction(self, event: Event) -> bool:
        """Whether this is ADK's error event for a refusal that is on its way to a model."""
        return event.error_message in self._corrections

    async def store(self, stop: Violation) -> list[Event]:
        """Store the results that the session lacks and any last answer, and return the events."""
        ctx = self._ctx
        stored = [e for e in ctx.session.events if e.invocation_id == ctx.invocation_id]
        events = list(self.calls.missing_results(stored, stop))
        if self.answer is not None:
            if ctx.run_config and ctx.run_config.streaming_mode.name == "SSE":
                events.append(self._said(self.answer, partial=True))
            events.append(self._said(self.answer, partial=False))
        return [await self._publish(event) for event in events]

    def _said(self, text: str, *, partial: bool) -> Event:
        return Event(
            invocation_id=self._ctx.invocation_id,
            author=self._author,
            content=types.Content(role="model", parts=[types.Part(text=text)]),
            partial=partial,
            finish_reason=None if partial else types.FinishReason.STOP,
        )

    async def _publish(self, event: Event) -> Event:
        # Nothing public gives an event the run's metadata and the plugins' changes.
        event = await self._runner._process_event_with_plugin_callbacks(
            invocation_context=self._ctx, event=event
        )
        if not event.partial:
            await self._runner.session_service.append_event(self._ctx.session, event)
        return event


def _gives_text(node: BaseNode) -> bool:
    """Whether a caller expects text from ``node``, which may end with one of its steps."""
    last: list[BaseNode] = []
    if isinstance(node, Workflow) and node.graph:
        leads_on = {edge.from_node.name for edge in node.graph.edges}
        last += [step for step in node.graph.nodes if step.name not in leads_on]
    elif isinstance(node, BaseAgent) and not isinstance(node, LlmAgent):
        last += node.sub_agents if isinstance(node, ParallelAgent) else node.sub_agents[-1:]
    return node.output_schema in (None, str) and all(map(_gives_text, last))
