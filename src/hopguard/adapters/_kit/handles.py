"""One run of a framework's app."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context as otel
from opentelemetry.trace import Span, get_current_span, set_span_in_context

from hopguard._api.guard import Guard
from hopguard._callables.signatures import kind_of
from hopguard._runtime import pauses
from hopguard._runtime.agent import ActiveAgent, start_agent
from hopguard._runtime.calls import RUNNERS, GuardedCall
from hopguard._runtime.context import SCOPES, Scope, enter, leave, owner
from hopguard._runtime.entry import RequestEntry
from hopguard.adapters._kit.agent import AgentRun, ToolRun
from hopguard.core.errors import ConfigurationError
from hopguard.core.turns import AgentStart, AgentTurn, CallPosition
from hopguard.telemetry._spans import AGENT_KEY


class Run:
    """Opens a request, or joins the one that is open. Make it where the app is called.

    ``resume`` is the key given to `pause`, for a run that carries on after one.
    """

    def __init__(
        self,
        guard: Guard,
        text: str,
        *,
        earlier: Iterable[str] = (),
        conversation_id: str | None = None,
        resume: Hashable | None = None,
    ) -> None:
        self.guard = guard
        self.state: Any = None
        """The adapter's own."""
        self.agents: list[AgentRun] = []
        """Those that are running, oldest first."""
        self._entry = RequestEntry(guard._config, text, earlier, (), conversation_id, join=True)
        self._resume = resume
        self._paused: list[pauses.PausedAgent] = []
        self._last: AgentTurn | None = None
        self._open = False
        outer = self._entry.outer
        self._caller = outer.locator if outer and self._entry.position else None

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Open the run, call ``fn`` inside it, and close it when ``fn`` has finished.

        ``fn`` may be, or return, a coroutine, a generator or an async generator.
        """
        return RUNNERS[kind_of(fn)](_RunCall(self, args, kwargs), fn)

    def open(self, span: Span | None = None, *, hold: bool = False) -> None:
        """Open by hand, where `call` doesn't fit. ``span`` is the framework's own, to write on.

        ``hold`` keeps a request that it joins open until `close`, as a stream needs.
        """
        entry = self._entry
        entry.begin(locator=_RunLocator(self), span=span)
        self._open = True
        self._request = entry.request
        self._held = hold and self._request.hold()
        if self._request.recorder.tracer is not None:
            entry.trace_context = otel.set_value(AGENT_KEY, self._name, entry.trace_context)
        if self._resume is not None:
            self._paused = pauses.take(self._request, self._resume, entry.text)

    def close(self, error: BaseException | None = None) -> None:
        """End what still runs. Raises a violation that the framework swallowed or wrapped."""
        if self._open:
            self._open = False
            # A refused handoff is marked on its own span, and is not its sender's failure.
            tripped = self._request.ledger.tripped is not None
            for agent in self.agents[::-1]:
                agent.end(None if tripped else error)
            try:
                self._entry.finish(error, self._last)
            finally:
                if self._held:
                    self._request.release(error)

    def recall(self, earlier: Iterable[str]) -> None:
        """Give the user's previous turns, where they can be read only once the run is open."""
        ledger = self._request.ledger
        if ledger.text == self._entry.text and self._entry.branch.within is None:
            ledger.recall(earlier)

    @contextmanager
    def inside(
        self, agent: AgentRun | None = None, tool: ToolRun | None = None, span: Span | None = None
    ) -> Iterator[None]:
        """Put the block inside the open run, and inside ``agent`` and its ``tool`` if given.

        What the framework keeps in the trace context stays. ``span`` is one of its own, that is
        to be the block's current span in place of ours.
        """
        scopes, trace = self._entry.scopes, self._entry.trace_context
        if agent is not None:
            scope = Scope(
                self._request, agent._turn.body, owner(), locator=_RunLocator(self, agent, tool)
            )
            scopes = {**SCOPES.get(), self._request.config: scope}
            trace = (tool or agent).trace_context
        entered = enter(scopes, None if trace is None else _over_current(trace, span))
        try:
            yield
        finally:
            leave(entered)

    def check(self) -> None:
        """Raise the violation that has tripped the request, if any."""
        self._request.check()

    def knows(self, name: str) -> bool:
        """Whether the guard has an agent of this name: decorated, declared or in ``agents``."""
        return self.guard._config.policy.knows(name)

    def start_agent(
        self,
        name: str,
        *,
        after: AgentRun | None = None,
        under: AgentRun | ToolRun | None = None,
        fixed: bool = False,
        task: str = "",
        said: Any = None,
        request: str = "",
        span: Span | None = None,
    ) -> AgentRun:
        """Start an agent: ``after`` one (a transfer), ``under`` one (a delegation), or first.

        ``fixed`` marks a step that the app's author laid down. ``said`` is what the sender says,
        as plain data, for the repeat count; leave it out for calls made side by side.
        In a run with no text, ``request`` stands for it, for this agent and its delegates.
        """
        agent = self._start(name, after, under, _FrameworkStart(task, request, fixed, said), span)
        with agent._starting():
            agent._active.echo()
        return agent

    async def astart_agent(
        self,
        name: str,
        *,
        after: AgentRun | None = None,
        under: AgentRun | ToolRun | None = None,
        fixed: bool = False,
        task: str = "",
        said: Any = None,
        request: str = "",
        span: Span | None = None,
    ) -> AgentRun:
        """Like `start_agent`, but an agent's ``echo`` doesn't block the event loop."""
        agent = self._start(name, after, under, _FrameworkStart(task, request, fixed, said), span)
        with agent._starting():
            await agent._active.echo_async()
        return agent

    def pause(self, key: Hashable) -> None:
        """Remember where the running agents stand, for the run that is given ``resume=key``."""
        pauses.keep(self._request, key, self._entry.text, self.agents)

    def _start(
        self,
        name: str,
        after: AgentRun | None,
        under: AgentRun | ToolRun | None,
        call: AgentStart,
        span: Span | None,
    ) -> AgentRun:
        if not self._open:
            raise ConfigurationError(f"Agent {name!r} started in a run that is not open.")
        request, branch = self._request, self._entry.branch
        request.check()
        if after is not None:
            after.end()
            position, parent = after._turn.onward(), after._parent
        elif under is not None:
            caller = under.agent if isinstance(under, ToolRun) else under
            position, parent = CallPosition(caller._turn.body), under.trace_context
        else:
            position, parent = CallPosition(branch), self._entry.trace_context
            under = self._caller.tool if isinstance(self._caller, _RunLocator) else None
        if isinstance(under, ToolRun):
            under.passed_control = True
        paused = next((p for p in self._paused if p.path[-1] == name and after is None), None)
        if paused is not None:
            self._paused.remove(paused)
            active = ActiveAgent(request, paused.turn(request.ledger, position), parent, span)
        elif after is None and self._last is None and (same := self._decorated_as(name, position)):
            turn = request.ledger.carry_on(same, position, same.repeats, same.own)
            active = ActiveAgent(request, turn, parent, span)
        else:
            active = start_agent(request, name, position, call, parent, span)
            if self._resume is not None:
                active.turn.first = False  # paused in another process: it may be a receiver
        if position.branch.within is branch.within:
            self._last = active.turn
        agent = AgentRun(self, active, parent, paused.received if paused else None)
        self.agents.append(agent)
        return agent

    def _decorated_as(self, name: str, position: CallPosition) -> AgentTurn | None:
        """Find a decorated function that only wraps this agent, so that it isn't counted twice."""
        within = position.branch.within
        wraps = within and not within.ended and within.agent == name and self._caller is None
        return within if wraps else None

    def _in_control(self) -> AgentRun | None:
        running = self.agents[::-1]
        return next((agent for agent in running if agent.tools), running[0] if running else None)

    def _name(self) -> str | None:
        running = self.agents[-1:]
        return running[0].name if running else None


def _over_current(ours: otel.Context, span: Span | None) -> otel.Context:
    """Return the current trace context, with our span and our agent's name in it."""
    merged = otel.Context({**ours, **otel.get_current(), AGENT_KEY: ours.get(AGENT_KEY)})
    return set_span_in_context(span or get_current_span(ours), merged)


class _FrameworkStart(AgentStart):
    exists = True

    def __init__(self, task: str, request: str, fixed: bool, said: Any) -> None:
        self.task, self.stand_in, self.fixed, self._said = task, request, fixed, said

    def said(self) -> Any:
        return self._said


class _RunLocator:
    def __init__(
        self, run: Run, agent: AgentRun | None = None, tool: ToolRun | None = None
    ) -> None:
        self.run = run
        self.exact = agent is not None
        self._agent = agent
        self._tool = tool

    @property
    def tool(self) -> ToolRun | None:
        agent = None if self.exact else self.run._in_control()
        return agent.tools[-1] if agent and agent.tools else self._tool

    def body_of(self, name: str) -> AgentTurn | None:
        direct = self._agent is not None and self._tool is None and self._agent.name == name
        return self() if direct else None

    def __call__(self) -> AgentTurn | None:
        agent = self._agent or self.run._in_control()
        return agent._turn if agent else None


class _RunCall(GuardedCall):
    def __init__(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._run = run
        self.args = args
        self.kwargs = kwargs
        self.request = run._entry.joins

    def begin(self) -> None:
        self._run.open()
        entry = self._run._entry
        self.scopes, self.trace_context = entry.scopes, entry.trace_context

    def finish(self, error: BaseException | None) -> None:
        self._run.close(error)


def current_runs() -> list[Run]:
    """Return the innermost open run of each guard here, for a hook that is given no handle."""
    focuses = (scope.locator for scope in SCOPES.get().values())
    return [
        locator.run for locator in focuses if isinstance(locator, _RunLocator) and locator.run._open
    ]


def current_tools() -> list[ToolRun]:
    """Return each guard's tool call whose ``with`` block this code runs in."""
    focuses = (scope.locator for scope in SCOPES.get().values())
    return [tool for f in focuses if isinstance(f, _RunLocator) and f.exact and (tool := f.tool)]
