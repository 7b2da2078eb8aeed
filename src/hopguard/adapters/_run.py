"""One run of a framework's app."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context as otel
from opentelemetry.trace import Span, get_current_span, set_span_in_context

from hopguard import _acting
from hopguard._calls import RUNNERS, Call
from hopguard._context import SCOPES, Scope, enter, leave, owner
from hopguard._guard import Guard
from hopguard._opening import Opening
from hopguard._signatures import kind_of
from hopguard.adapters import _pauses
from hopguard.adapters._agent import AgentRun, ToolRun
from hopguard.core.errors import ConfigurationError
from hopguard.core.turns import Arrival, Place, Turn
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
        self._opening = Opening(guard._engine, text, earlier, (), conversation_id, join=True)
        self._resume = resume
        self._paused: list[_pauses.PausedAgent] = []
        self._last: Turn | None = None
        self._open = False
        outer = self._opening.outer
        self._caller = outer.focus if outer and self._opening.place else None

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Open the run, call ``fn`` inside it, and close it when ``fn`` has finished.

        ``fn`` may be, or return, a coroutine, a generator or an async generator.
        """
        return RUNNERS[kind_of(fn)](_RunCall(self, args, kwargs), fn)

    def open(self, span: Span | None = None, *, hold: bool = False) -> None:
        """Open by hand, where `call` doesn't fit. ``span`` is the framework's own, to write on.

        ``hold`` keeps a request that it joins open until `close`, as a stream needs.
        """
        opening = self._opening
        opening.begin(focus=_Focus(self), span=span)
        self._open = True
        self._session = opening.session
        self._held = hold and self._session.hold()
        if self._session.recorder.tracer is not None:
            opening.trace_context = otel.set_value(AGENT_KEY, self._name, opening.trace_context)
        if self._resume is not None:
            self._paused = _pauses.take(self._session, self._resume, opening.text)

    def close(self, error: BaseException | None = None) -> None:
        """End what still runs. Raises a violation that the framework swallowed or wrapped."""
        if self._open:
            self._open = False
            # A refused handoff is marked on its own span, and is not its sender's failure.
            tripped = self._session.ledger.tripped is not None
            for agent in self.agents[::-1]:
                agent.end(None if tripped else error)
            try:
                self._opening.finish(error, self._last)
            finally:
                if self._held:
                    self._session.release(error)

    def recall(self, earlier: Iterable[str]) -> None:
        """Give the user's previous turns, where they can be read only once the run is open."""
        ledger = self._session.ledger
        if ledger.text == self._opening.text and self._opening.branch.within is None:
            ledger.recall(earlier)

    @contextmanager
    def inside(
        self, agent: AgentRun | None = None, tool: ToolRun | None = None, span: Span | None = None
    ) -> Iterator[None]:
        """Put the block inside the open run, and inside ``agent`` and its ``tool`` if given.

        What the framework keeps in the trace context stays. ``span`` is one of its own, that is
        to be the block's current span in place of ours.
        """
        scopes, trace = self._opening.scopes, self._opening.trace_context
        if agent is not None:
            scope = Scope(self._session, agent._turn.body, owner(), focus=_Focus(self, agent, tool))
            scopes = {**SCOPES.get(), self._session.engine: scope}
            trace = (tool or agent).trace_context
        entered = enter(scopes, None if trace is None else _over_current(trace, span))
        try:
            yield
        finally:
            leave(entered)

    def check(self) -> None:
        """Raise the violation that has tripped the request, if any."""
        self._session.check()

    def knows(self, name: str) -> bool:
        """Whether the guard has an agent of this name: decorated, declared or in ``agents``."""
        return self.guard._engine.policy.knows(name)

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
        agent = self._start(name, after, under, _Arrival(task, request, fixed, said), span)
        with agent._starting():
            agent._acting.echo()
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
        agent = self._start(name, after, under, _Arrival(task, request, fixed, said), span)
        with agent._starting():
            await agent._acting.echo_async()
        return agent

    def pause(self, key: Hashable) -> None:
        """Remember where the running agents stand, for the run that is given ``resume=key``."""
        _pauses.keep(self._session, key, self._opening.text, self.agents)

    def _start(
        self,
        name: str,
        after: AgentRun | None,
        under: AgentRun | ToolRun | None,
        call: Arrival,
        span: Span | None,
    ) -> AgentRun:
        if not self._open:
            raise ConfigurationError(f"Agent {name!r} started in a run that is not open.")
        session, branch = self._session, self._opening.branch
        session.check()
        if after is not None:
            after.end()
            place, parent = after._turn.onward(), after._parent
        elif under is not None:
            caller = under.agent if isinstance(under, ToolRun) else under
            place, parent = Place(caller._turn.body), under.trace_context
        else:
            place, parent = Place(branch), self._opening.trace_context
            under = self._caller.tool if isinstance(self._caller, _Focus) else None
        if isinstance(under, ToolRun):
            under.passed_control = True
        paused = next((p for p in self._paused if p.path[-1] == name and after is None), None)
        if paused is not None:
            self._paused.remove(paused)
            acting = _acting.Acting(session, paused.turn(session.ledger, place), parent, span)
        elif after is None and self._last is None and (same := self._decorated_as(name, place)):
            turn = session.ledger.carry_on(same, place, same.repeats, same.own)
            acting = _acting.Acting(session, turn, parent, span)
        else:
            acting = _acting.start(session, name, place, call, parent, span)
            if self._resume is not None:
                acting.turn.first = False  # paused in another process: it may be a receiver
        if place.branch.within is branch.within:
            self._last = acting.turn
        agent = AgentRun(self, acting, parent, paused.received if paused else None)
        self.agents.append(agent)
        return agent

    def _decorated_as(self, name: str, place: Place) -> Turn | None:
        """Find a decorated function that only wraps this agent, so that it isn't counted twice."""
        within = place.branch.within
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


class _Arrival(Arrival):
    exists = True

    def __init__(self, task: str, request: str, fixed: bool, said: Any) -> None:
        self.task, self.request, self.fixed, self._said = task, request, fixed, said

    def said(self) -> Any:
        return self._said


class _Focus:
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

    def body_of(self, name: str) -> Turn | None:
        direct = self._agent is not None and self._tool is None and self._agent.name == name
        return self() if direct else None

    def __call__(self) -> Turn | None:
        agent = self._agent or self.run._in_control()
        return agent._turn if agent else None


class _RunCall(Call):
    def __init__(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._run = run
        self.args = args
        self.kwargs = kwargs
        self.session = run._opening.joins

    def begin(self) -> None:
        self._run.open()
        opening = self._run._opening
        self.scopes, self.trace_context = opening.scopes, opening.trace_context

    def finish(self, error: BaseException | None) -> None:
        self._run.close(error)


def current_runs() -> list[Run]:
    """Return the innermost open run of each guard here, for a hook that is given no handle."""
    focuses = (scope.focus for scope in SCOPES.get().values())
    return [focus.run for focus in focuses if isinstance(focus, _Focus) and focus.run._open]


def current_tools() -> list[ToolRun]:
    """Return each guard's tool call whose ``with`` block this code runs in."""
    focuses = (scope.focus for scope in SCOPES.get().values())
    return [tool for f in focuses if isinstance(f, _Focus) and f.exact and (tool := f.tool)]
