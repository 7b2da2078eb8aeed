"""Where the running code stands in a guarded run, and so what an agent started there follows."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from agent_framework import (
    AgentExecutor,
    Executor,
    Message,
    RawAgent,
    Workflow,
    WorkflowEvent,
    observability,
)
from opentelemetry import trace
from opentelemetry.trace import Span

from hopguard import Guard
from hopguard.adapters import AgentRun, Frames, Run, ToolRun
from hopguard.adapters.agent_framework.spec import ADAPTER


def framework_span() -> Span | None:
    """Return the span that the framework has just opened, unless its tracing is off."""
    span = trace.get_current_span()
    return span if observability.OBSERVABILITY_SETTINGS.ENABLED and span.is_recording() else None


def is_a(executor: Executor | None, kind: str) -> bool:
    """Check a class by its name, since the orchestrations package may not be installed."""
    return any(base.__name__ == kind for base in type(executor).__mro__)


class AgentFrameworkRunState:
    """One guarded run, with every workflow and agent that runs inside it."""

    run: Run
    workflow: Workflow | None = None  # the outermost one

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.is_open = False
        self.agent_answers = False  # the last answer comes out as an agent's own
        self._answer: Message | None = None
        self._spans = ExitStack()

    def prepare(self, words: list[str], resume: str | None = None, *, replay: bool = False) -> None:
        *earlier, text = words or [""]
        self.run = Run(self.guard, text, earlier=earlier, resume=resume, replay=replay)

    def open(self, span: Span | None = None) -> None:
        self.run.open(span, hold=True)
        self.is_open = True
        self.keep_open(span)

    def last_answer(self, error: BaseException | None = None) -> Message | None:
        """Return the message that the run is to end with, if it is stopped and has one."""
        if self._answer is None and self.is_open:
            text = self.run.last_answer(error)
            if text is not None:
                self._answer = Message("assistant", [text], message_id=uuid.uuid4().hex)
        return self._answer

    def see_event(self, event: WorkflowEvent[Any]) -> None:
        """Called with each event of the outermost workflow."""

    def see_input(self, messages: Sequence[Message]) -> None:
        """Called with all that a model is about to read."""

    def save_words(self) -> None:
        """Called wherever the app may have edited the user's words."""

    def inside(self) -> AbstractContextManager[None]:
        """Enter the run, and keep the framework's span as the parent of what follows."""
        return self.run.inside(span=framework_span())

    def keep_open(self, span: Span | None) -> None:
        """Keep the framework from ending ``span`` until the run closes and has written on it."""
        if span is not None:
            end = span.end
            with suppress(AttributeError):
                span.end = lambda end_time=None: None  # type: ignore[method-assign]
                self._spans.callback(end)

    def close(self, error: BaseException | None) -> None:
        if self.is_open:
            self.is_open = False
            with self._spans:
                self.run.close(error)


@dataclass(eq=False)
class AgentEnding:
    """How a stopped agent ends: we answer its next model call, so that its history is saved.

    The framework stores a tool's result with the model call that follows it, or with the whole run.
    """

    says_answer: bool  # whether the last answer belongs in this agent's history
    reached: bool = False
    # Messages that a provider which keeps the history never got.
    unsent: list[Message] = field(default_factory=list)


@dataclass(eq=False)
class AgentFrameworkVisit:
    """One run of one agent."""

    agent: AgentRun
    session: object = None
    receivers: list[str] | None = None  # in a handoff workflow, those that it can hand to
    ending: AgentEnding | None = None  # an executor that is its own agent has none
    answer: str = ""
    twin_calls: bool = False  # its model's last turn made the same call more than once
    gated: set[str] = field(default_factory=set)  # the IDs of that turn's calls that were judged


@dataclass(eq=False)
class AgentFrameworkFrame:
    """A running workflow, executor, agent or tool."""

    state: AgentFrameworkRunState
    name: str = ""
    # The caller of an agent that starts here and follows nobody.
    under: AgentRun | ToolRun | None = None
    last: AgentFrameworkVisit | None = None  # the agent that the next one here follows
    visit: AgentFrameworkVisit | None = (
        None  # the agent in control; any that starts here is its delegate
    )
    executor: Executor | None = None
    # On a workflow's frame: the last agent behind each executor's messages, latest executor last.
    senders: dict[str, AgentFrameworkVisit | None] = field(default_factory=dict)
    ended: bool = False
    workflow: Workflow | None = None  # a workflow's own, or the one that an executor is in
    # On a workflow's frame: an event for each running executor, set when that executor ends.
    busy: set[asyncio.Event] = field(default_factory=set)
    # On an executor's or a workflow's frame: the messages that a stopped agent's next run needs.
    unsent: list[tuple[AgentExecutor, list[Message]]] = field(default_factory=list)

    @property
    def is_live(self) -> bool:
        """False in leftover work and in a new ``guard.request``, which may be another user's."""
        return not self.ended and self.state.is_open and self.state.run.is_current()

    def entered(self) -> AbstractContextManager[None]:
        return FRAMES.at(self)

    @property
    def own_agent(self) -> RawAgent[Any] | None:
        """The agent that this executor is there to run. Any other call is its middleware's."""
        agent = self.executor.agent if isinstance(self.executor, AgentExecutor) else None
        return agent if isinstance(agent, RawAgent) else None

    @property
    def own_visit(self) -> AgentFrameworkVisit | None:
        """The agent in control, unless this is inside one of its tools."""
        return self.visit if self.visit and self.under is self.visit.agent else None

    def executor_of(self, agent: RawAgent[Any]) -> AgentExecutor | None:
        """Find an agent's executor.

        Cancelling a request runs the agent from the workflow's frame.
        """
        everyone = self.workflow.executors.values() if self.workflow else ()
        found = [self.executor] if self.executor else everyone
        return next((e for e in found if isinstance(e, AgentExecutor) and e.agent is agent), None)

    def keep_unsent(self) -> None:
        """Put unsent messages in each agent's next input. An executor has no public way to."""
        for executor, messages in self.unsent:
            executor._cache = messages
        self.unsent.clear()

    @property
    def calls_models_itself(self) -> bool:
        """Whether a model call made here is an executor's own."""
        return self.executor is not None and self.own_agent is None and self.is_live

    def arrival(self, given: str, *, by_handoff: bool = False) -> dict[str, Any]:
        """Return the arguments of ``start_agent`` for an agent that starts here."""
        if self.visit is not None:
            said = None if self.visit.twin_calls else given
            return {"under": self.under, "task": given, "said": said}
        if self.last is None:
            return {"under": self.under, "task": given}
        answer = self.last.answer
        # A loop over items may give the same answer to each, so a repeat needs the same input too.
        words = answer if by_handoff else [answer, given]
        how = {"fixed": not by_handoff, "task": answer, "said": words}
        return {"after": self.last.agent, **how}

    def in_control(self, given: str = "") -> AgentFrameworkVisit:
        """Return the agent in control. An executor that calls a model or a tool becomes one."""
        if self.visit is None:
            self.visit = AgentFrameworkVisit(
                self.state.run.start_agent(self.name, **self.arrival(given))
            )
            self.under = self.visit.agent
        return self.visit


FRAMES = Frames[AgentFrameworkFrame](ADAPTER)
