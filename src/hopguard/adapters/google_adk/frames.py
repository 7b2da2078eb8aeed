"""How a hook finds its run and agent, and how ADK's generators are kept inside them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.adk.agents import InvocationContext, LlmAgent, SequentialAgent
from google.adk.events import Event
from google.adk.runners import Runner
from google.genai import types
from opentelemetry import context as otel
from opentelemetry import trace

from hopguard import Guard, Violation
from hopguard.adapters import AgentRun, Frames, Run, ToolRun, arelay, cannot_guard, current_tools
from hopguard.adapters.google_adk.contents import detached, is_answer, stored_turns, text_of
from hopguard.adapters.google_adk.edits import SessionEdits
from hopguard.adapters.google_adk.endings import AdkEnding
from hopguard.adapters.google_adk.envelopes import refuse_unopened_envelope
from hopguard.adapters.google_adk.formats import CONTENTS
from hopguard.adapters.google_adk.interactions import InteractionChain
from hopguard.adapters.google_adk.lines import AgentLine
from hopguard.adapters.google_adk.spec import ADAPTER
from hopguard.adapters.google_adk.usage import AdkModelCall

Events = AsyncGenerator[Event, None]
AgentBlock = Callable[[trace.Span], AbstractAsyncContextManager[None]]


class ModelError(Exception):
    """Marks the trace as failed when ADK ends a run with an ``error_code`` and raises nothing."""


class AdkFrame(NamedTuple):
    state: AdkRunState
    inner: AdkPosition | None = None
    agent_block: AgentBlock | None = None
    """Starts and ends the agent whose span ADK opens here."""
    sync_runner: Runner | None = None
    """The runner whose sync ``run`` was called, and will call ``run_async``."""

    @property
    def position(self) -> AdkPosition | None:
        """The current place in the run, or ``None`` until the run has opened."""
        return self.inner or self.state.root


FRAMES = Frames[AdkFrame](ADAPTER)


class AdkRunState:
    """One run's state.

    It is made where the runner is called, and opened once ADK has stored the user's message.
    """

    def __init__(
        self,
        guard: Guard,
        inherited: Guard | None,
        runner: Runner,
        message: types.Content | None,
        session_id: str,
    ) -> None:
        self.guard = guard
        self.inherited = inherited
        """The guard of the run in which this one was called."""
        self.streaming = False
        self.closed = False
        self.holds_answer = False
        """The caller has the run's final response, and has not asked for more."""
        self._model_error: ModelError | None = None
        self.span: trace.Span | None = None
        self.parent_span: trace.Span | None = None
        """The span that another tracer, such as OpenInference, opened in place of ADK's own."""
        self.root: AdkPosition | None = None
        self.seen: set[str] = set()
        """The IDs of transfer events already reported. Each also passes through outer agents."""
        self.pause_key: tuple[str, ...] = ()
        self.chains: dict[tuple[str, str | None], InteractionChain] = {}
        """The Interactions API chains, by agent name and branch."""
        self.edits: SessionEdits
        self.ending: AdkEnding
        self._runner = runner
        self._text = text_of(message)
        self._resumes = message is None or is_answer(message)
        self._run = Run(guard, self._text, conversation_id=session_id)
        self._picked = any(tool.agent.run.guard is guard for tool in current_tools())
        outer = frame.inner if (frame := FRAMES.get()) else None
        self._agent_tool = outer.tool if outer and outer.line.wraps == runner.agent.name else None

    def open(self, ctx: InvocationContext) -> None:
        refuse_unopened_envelope(self.guard, ctx)
        session, turns = ctx.session, stored_turns(ctx)
        said = [turn.content for turn in turns] or [ctx.user_content]
        *earlier, text = map(text_of, said)
        self.pause_key = (session.app_name, session.user_id, session.id, ctx.invocation_id)
        # A plugin may have rewritten the message, say to redact it. The stored one is the request.
        if self._resumes or text != self._text:
            resume = self.pause_key if self._resumes else None
            own = (event for event in session.events if event.invocation_id == ctx.invocation_id)
            replay = not any(event.long_running_tool_ids for event in own)
            self._run = Run(
                self.guard, text, conversation_id=session.id, resume=resume, replay=replay
            )
        self._run.state = self
        self._run.open(self.span, hold=True, parent=self.parent_span)
        self.ending = AdkEnding(self._run, self._runner, ctx)
        self.root = AdkPosition(AgentLine(self._run, task=text, said=text, picked=self._picked))
        self._run.recall(earlier)
        self.edits = SessionEdits(self._run, session.events, turns)
        self._run.notice([detached(content) for content in said if content], CONTENTS)

    @property
    def stopped(self) -> Violation | None:
        return None if self.root is None else self._run.stopped

    def read(self, event: Event) -> None:
        """Note an event that has come out of the runner."""
        if self.root is None or event.partial:
            return
        self.ending.calls.stored(event)
        if event.content or event.error_code:
            failed = bool(event.error_code) and not (event.content and event.content.parts)
            self._model_error = ModelError(event.error_code) if failed else None
        self.holds_answer = event.is_final_response() and _ends(self._runner.agent, event.author)
        if self._agent_tool is not None and (event.content or event.error_code):
            # AgentTool gives the message of a model's error as its result.
            self._agent_tool.failed = bool(event.error_code) and not text_of(event.content)

    def close(self, error: BaseException | None) -> None:
        self.closed = True
        if self.root is not None:
            if error is None or isinstance(error, Exception):  # the run's caller is still reading
                self.ending.take_answer(error)
            if self.ending.answer is not None:
                error = None
            elif error is None or (self.holds_answer and not isinstance(error, Exception)):
                # A caller that stops reading at the final response has finished the run.
                error = self._model_error
        self._run.close(error)


def _ends(root: Any, author: str) -> bool:
    """Whether a final response by ``author`` ends the whole run, and not just an early step."""
    if isinstance(root, SequentialAgent) and root.sub_agents:
        last = root.sub_agents[-1]
        return last.find_agent(author) is not None and _ends(last, author)
    return isinstance(root, LlmAgent)


@dataclass
class AdkPosition:
    """A place in an open run: its top, an agent, or one of an agent's tool calls."""

    line: AgentLine
    """The line that an agent joins if it starts here."""
    agent: AgentRun | None = None
    tool: ToolRun | None = None
    home: AgentLine | None = None
    """The line that ``agent`` itself is on."""
    context: dict[str, Any] = field(default_factory=dict)
    """The arguments of the agent's own tool that asked for a transfer."""
    transfers: set[str | None] = field(default_factory=set)
    """The IDs of the calls that asked for a transfer, in the agent's latest model turn."""
    said: str = ""
    """The model's text in that turn."""
    model_call: AdkModelCall | None = None

    def acting(self) -> AgentRun | None:
        """Return the agent whose model or tool is called here.

        If that is unknown, an enforcing guard raises, and an observing guard gets ``None``.
        """
        if self.agent is None:
            cannot_guard(
                self.line.run.guard,
                "hopguard can't tell which agent is running. An ADK agent of your own must "
                "override _run_async_impl, not run_async.",
            )
        return self.agent

    @contextmanager
    def inside(self, agent_block: AgentBlock | None = None) -> Iterator[None]:
        """Enter the run. Outside any agent, ADK's own span stays the parent of what follows."""
        run, theirs = self.line.run, trace.get_current_span()
        span = theirs if self.agent is None and theirs.is_recording() else None
        frame = AdkFrame(run.state, self, agent_block)
        with FRAMES.at(frame), run.inside(self.agent, self.tool, span):
            yield


def within(enter: Callable[[], AbstractContextManager[Any]], events: Events) -> Events:
    """Relay ``events``, and keep current any span that they hold open across their yields."""
    left: otel.Context | None = None

    @contextmanager
    def step() -> Iterator[None]:
        nonlocal left
        with enter():
            token = otel.attach(otel.get_current() if left is None else left)
            try:
                yield
            finally:
                left = otel.get_current()
                otel.detach(token)

    return arelay(events, step=step)
