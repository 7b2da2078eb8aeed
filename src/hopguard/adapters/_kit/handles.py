"""The handles through which an adapter reports: one run of an app, its agents and their tools."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from opentelemetry import context as otel
from opentelemetry.context import Context
from opentelemetry.trace import Span, set_span_in_context

from hopguard._api.guard import Guard
from hopguard._callables.signatures import kind_of
from hopguard._callables.stepping import RUNNERS
from hopguard._runtime import pauses
from hopguard._runtime.agent import ActiveAgent, start_agent
from hopguard._runtime.calls import GuardedCall
from hopguard._runtime.context import SCOPES, Scope, enter, leave, owner
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.recovery import LastAnswer
from hopguard._runtime.tool import GatedCall, Repeat, count_call
from hopguard.adapters._kit.model_calls import ModelCalls
from hopguard.adapters._kit.models import transfer_to_nobody
from hopguard.adapters._kit.run_endings import RunEndings
from hopguard.adapters._kit.run_words import RunWords
from hopguard.core.arguments import to_json
from hopguard.core.conditions import Undecidable
from hopguard.core.errors import ConfigurationError
from hopguard.core.gate import check_ungated
from hopguard.core.records import Handoff, HandoffPackage
from hopguard.core.schemas import from_schema
from hopguard.core.turns import AgentStart, AgentTurn, CallPosition
from hopguard.core.wire.envelope import ContinuedLedger
from hopguard.telemetry._contexts import over_current
from hopguard.telemetry._names import UNKNOWN
from hopguard.telemetry._spans import AGENT_KEY

Schema = Mapping[str, Any] | Callable[[], Mapping[str, Any] | None] | None


class Run(RunWords, RunEndings):
    """One call of a framework's app. It opens a request, or joins the one that is open.

    Make it in the task or thread that calls the app, and then use `call`, `stream` or `open`.

    Args:
        guard: The app's guard.
        text: The user's words.
        earlier: The user's earlier turns, oldest first.
        conversation_id: An ID for the conversation, which goes on the spans.
        resume: The key that was given to `pause`, if this run carries on after a pause.
        replay: Don't warn if ``resume`` finds no pause. Use it when the stored state may not be
            a pause, as in a retry.
        aside: Never join the open request, so that this run isn't a hop. Use it for a guardrail.
    """

    def __init__(
        self,
        guard: Guard,
        text: str,
        *,
        earlier: Iterable[str] = (),
        conversation_id: str | None = None,
        resume: Hashable | None = None,
        replay: bool = False,
        aside: bool = False,
    ) -> None:
        self.guard = guard
        self.state: Any = None
        """The adapter's own."""
        self.agents: list[AgentRun] = []
        """Those that are running, oldest first."""
        self._entry = RequestEntry(
            guard._config, text, earlier, (), conversation_id, join=not aside, found=True
        )
        self.pause_note: Any = None
        """The ``note`` of the pause that it resumes, once it is open."""
        self._resume = resume
        self._replay = replay
        self._paused: list[pauses.PausedAgent] = []
        self._last: AgentTurn | None = None
        self._failure: BaseException | None = None
        self._open = self._holds_text = False
        outer = self._entry.outer
        self._caller = outer.locator if outer and self._entry.position else None
        self._whole: Run | None = None  # the run that this one is a part of

    def part(self) -> Run:
        """Return a run that joins this one's request, though it is made in another task or thread.

        It is for an app that runs other apps as its steps. Call it while this run `is_current`.
        """
        part = Run(self.guard, self._request.ledger.words.request.original)
        part._whole, part._caller = self, self._caller
        return part

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Open the run, call ``fn`` inside it, and close it when ``fn`` has finished.

        ``fn`` may be, or return, a coroutine, a generator or an async generator.
        """
        return RUNNERS[kind_of(fn)](_RunCall(self, args, kwargs), fn)

    def stream(self, make: Callable[[], Any]) -> Any:
        """Like `call`, where ``make`` returns a generator. The run opens at the first read."""
        return RUNNERS["generator"](_RunCall(self, (), {}), make)

    def astream(self, make: Callable[[], Any]) -> Any:
        """Like `stream`, for an async generator."""
        return RUNNERS["async_generator"](_RunCall(self, (), {}), make)

    def open(
        self, span: Span | None = None, *, hold: bool = False, parent: Span | None = None
    ) -> None:
        """Open the run by hand, where `call` doesn't fit. You must then `close` it.

        Args:
            span: The framework's own span for the run, to which the guard adds its attributes.
            hold: If the run joins a request, keep that open until `close`. A stream needs this.
            parent: A span that another tracer has opened since the app was called. The guard's
                spans go under it.
        """
        entry = self._entry
        if parent is not None:
            entry.trace_context = set_span_in_context(parent, entry.trace_context)
        entry.begin(locator=_RunLocator(self), span=span)
        self._open = True
        self._request = entry.request
        self._answer = LastAnswer(entry, holds_text=self._holds_text)
        self._held = hold and self._request.hold()
        if self._request.recorder.tracer is not None:
            entry.trace_context = otel.set_value(AGENT_KEY, self._name, entry.trace_context)
        if self._resume is not None:
            try:
                self._take_pause()
            except BaseException as error:
                self.close(error)
                raise

    def _take_pause(self) -> None:
        config, entry = self._request.config, self._entry
        ledger = self._request.ledger
        found = config.pauses.take(ledger, self._resume, entry.text, entry.branch.repeats)
        self._request.recorder.mark_paused(False)
        if found is not None:
            self._paused, self.pause_note = list(found.agents), found.note
        elif not (self._replay or isinstance(ledger, ContinuedLedger)):
            config.warn_once(
                "a run has resumed from a pause that this process doesn't know, so its counts and "
                "its request's own constraints start anew. To keep them, give every process the "
                "same Guard(keys=[...], store=redis.Redis(...))."
            )

    def fail(self, error: BaseException) -> None:
        """Mark the trace as failed with ``error`` when the run closes. This raises nothing.

        Use it when the framework returns a failure as a result. A ``CancelledError`` marks the
        trace as cancelled.
        """
        self._failure = error

    def close(self, error: BaseException | None = None) -> None:
        """End the run, and any agent that is still running.

        If the framework swallowed or wrapped a violation that stopped the request, this raises it.
        """
        if self._open:
            self._open = False
            if error is None and self.stopped is None:
                error = self._failure
            self._answer.give_up(error)
            self._answer.close()
            # A refused handoff is marked on its own span, and is not its sender's failure.
            tripped = self._request.ledger.tripped is not None
            for agent in self.agents[::-1]:
                agent.end(None if tripped else error)
            if self._whole is not None and self._last is not None:
                self._whole._last = self._last
            try:
                self._entry.finish(error, self._last)
            finally:
                if self._held:
                    self._request.release(error)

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
        entered = enter(scopes, None if trace is None else over_current(trace, span))
        try:
            yield
        finally:
            leave(entered)

    def is_current(self) -> bool:
        """Whether this run is open, and the calling code isn't in a request or run inside it."""
        return self in current_runs()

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
        picked: bool = False,
        receivers: Collection[str] = (),
    ) -> AgentRun:
        """Report that an agent starts. With neither ``after`` nor ``under``, it is the first.

        Args:
            name: The agent's name.
            after: The sender, for a transfer. This ends that agent.
            under: The calling agent or tool, for a delegation.
            fixed: The app's author chose this step, so it doesn't count against ``max_hops``.
            task: What the agent is asked to do.
            said: What the sender says, as plain data, for ``max_repeats`` to compare. Leave it out
                for calls that run side by side.
            request: In a run with no text, the user's words for this agent and its delegates.
            span: The framework's own span for the agent.
            picked: A model chose this step, and you will tell that model if it is refused.
            receivers: The agents that the model could pick, which a refusal names.

        Raises:
            Violation: The guard refuses the step, or the request has already stopped.
            ConfigurationError: The run isn't open.
        """
        start = _FrameworkStart(task, request, fixed, said, picked, receivers)
        agent = self._start(name, after, under, start, span)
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
        picked: bool = False,
        receivers: Collection[str] = (),
    ) -> AgentRun:
        """Like `start_agent`, but an agent's ``echo`` doesn't block the event loop."""
        start = _FrameworkStart(task, request, fixed, said, picked, receivers)
        agent = self._start(name, after, under, start, span)
        with agent._starting():
            await agent._active.echo_async()
        return agent

    def pause(
        self,
        key: Hashable,
        *,
        stored_text: str | None = None,
        note: Any = None,
        finished: bool = False,
    ) -> None:
        """Save where the running agents stand, for a later run that is given ``resume=key``.

        Args:
            key: Identifies the pause. ``ascii(key)`` must be the same in every process.
            stored_text: The text that the later run will read from the framework's state, if it
                isn't this run's text.
            note: JSON data, which the later run finds in `pause_note`.
            finished: The run has answered, and only waits for the user's next turn.
        """
        if not finished:
            self._request.recorder.mark_paused()
        agents = [pauses.PausedAgent.of(agent._turn, agent._received) for agent in self.agents]
        self._request.config.pauses.keep(
            self._request.ledger,
            key,
            self._entry.text,
            agents or self._paused,
            (self.agents[-1]._turn if self.agents else self._entry.branch).repeats,
            stored_text=stored_text,
            note=note,
        )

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
            under.passed_control = call.picked = True
            under._gated.passed_control()
        paused = next((p for p in self._paused if p.path[-1] == name and after is None), None)
        if paused is not None:
            self._paused.remove(paused)
            active = ActiveAgent(request, paused.turn(request.ledger, position), parent, span)
        elif after is None and self._last is None and (same := self._decorated_as(name, position)):
            turn = request.ledger.carry_on(same, position, same.repeats, same.own)
            active = ActiveAgent(request, turn, parent, span)
        else:
            call.resumes = (self._whole or self)._resume is not None  # paused in another process
            active = start_agent(request, name, position, call, parent, span)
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


class AgentRun(ModelCalls):
    """An agent that is running. Get one from `Run.start_agent`, and report its calls to it."""

    def __init__(
        self, run: Run, acting: ActiveAgent, parent: Context | None, received: int | None
    ) -> None:
        self.run = run
        self.name = acting.turn.agent
        self.tools: list[ToolRun] = []
        """Its calls that are running."""
        self._active = acting
        self._turn = acting.turn
        self._parent = parent
        self._received = received

    @property
    def trace_context(self) -> Context | None:
        """The OpenTelemetry context for spans that belong under this agent, if there is one."""
        return self._active.trace_context

    @property
    def package(self) -> HandoffPackage:
        """The agent's `HandoffPackage`."""
        return self._active.package

    def inside(self) -> AbstractContextManager[None]:
        """Make this the current agent for spans, decorated code and runs started in the block."""
        return self.run.inside(self)

    def failed_call(
        self,
        name: str,
        arguments: Any,
        *,
        receivers: Collection[str] | None = None,
        text: str = "",
        prefixes: tuple[str, ...] = ("transfer_to_",),
    ) -> None:
        """Report a tool call that can't be made, because it is malformed or names no real tool.

        The guard checks whether it is part of a loop. If the tool doesn't exist, also pass the
        ``receivers`` that the agent can hand off to, and the ``prefixes`` of the framework's
        transfer tools. The guard then checks whether it is a transfer to an unknown agent.

        If this raises a violation, give the model `result_for` that violation.
        """
        request = self._active.request
        request.check()
        nobody = None if receivers is None else transfer_to_nobody(name, receivers, prefixes)
        if nobody is not None and receivers is not None:
            self.hand_off(nobody, reachable=receivers, reason=text, picked=True)
        if request.ledger.counts_tools:
            # A name that a model made up is content, and stays out of spans and logs.
            named = name if receivers is None else UNKNOWN
            repeat = Repeat(self._turn.repeats, lambda: [name, _as_given(arguments)])
            request.report(
                count_call(request.ledger, self._turn, (named,), repeat), self._active.handle
            )

    def hand_off(
        self,
        receiver: str,
        *,
        reachable: Collection[str],
        reason: str = "",
        task: str = "",
        context: Mapping[str, Any] | None = None,
        picked: bool = False,
    ) -> None:
        """Check and count a transfer that the agent asks for, before the framework makes it.

        ``reachable`` names the receivers that exist. Pass ``picked`` if a model chose the transfer,
        and you will tell that model of a refusal. The receiver's start is not counted again.

        Raises:
            Violation: The guard refuses the transfer.
        """
        if picked:
            self._check_budget()
        self._active.hand_off(
            Handoff(receiver, reason, task, dict(context or {})), reachable, picked
        )

    def check_hand_off(
        self,
        receiver: str,
        *,
        reachable: Collection[str],
        reason: str = "",
        task: str = "",
        context: Mapping[str, Any] | None = None,
    ) -> None:
        """Check a model's transfer like `hand_off`, but count it only when the receiver starts."""
        self._check_budget()
        self._active.check_hand_off(Handoff(receiver, reason, task, dict(context or {})), reachable)

    def would_be_told(self) -> None:
        """Report that the model could have been told, had its transfer been refused.

        Call it if you check transfers early only when `Run.recovers` is true, and it is false.
        ``hopguard replay`` then knows that a refusal could have been corrected.
        """
        self._turn.can_be_told = True

    def call_tool(
        self,
        name: str,
        arguments: Any,
        *,
        schema: Schema = None,
        aliases: tuple[str, ...] = (),
        span: Span | None = None,
    ) -> ToolRun:
        """Check a tool call. If it is allowed, run the tool inside ``with`` the result.

        Args:
            name: The tool's name.
            arguments: A mapping or its JSON, or ``None`` if you can't see the arguments.
            schema: Their JSON Schema, or a function that returns it. Without one, a value of the
                wrong type can fool a condition.
            aliases: Other names that a rule may use for the tool, if the framework renames tools.
            span: The framework's own span for the call.

        Raises:
            Violation: The guard refuses the call. Give the model `result_for` that violation.
        """
        self._active.request.config.meet_tool((name, *aliases))
        gated = GatedCall(self._active.request, self._turn, name, self.trace_context, span, aliases)
        gated.clear(_reader(arguments, schema), self._repeat(arguments))
        return ToolRun(self, gated)

    async def acall_tool(
        self,
        name: str,
        arguments: Any,
        *,
        schema: Schema = None,
        aliases: tuple[str, ...] = (),
        span: Span | None = None,
    ) -> ToolRun:
        """Like `call_tool`, but waiting for an approval doesn't block the event loop."""
        self._active.request.config.meet_tool((name, *aliases))
        gated = GatedCall(self._active.request, self._turn, name, self.trace_context, span, aliases)
        await gated.clear_async(_reader(arguments, schema), self._repeat(arguments))
        return ToolRun(self, gated)

    def tool_succeeded(self, name: str) -> None:
        """Report the success of a call that the guard allowed, and that ran outside this run."""
        if (ledger := self._active.request.ledger).has_started(name):
            ledger.finish_tool((name,))

    def cannot_gate(self, name: str) -> None:
        """Report a tool that runs where no hook sees it, such as at the model's provider.

        Raises ``ConfigurationError`` if a rule would have to stop it.
        """
        check_ungated(self._active.request.ledger, self._turn, name)

    def end(self, error: BaseException | None = None) -> None:
        """End the agent and its calls. Does nothing a second time."""
        for tool in self.tools[::-1]:
            tool.failed = True  # it never finished
            tool.end(error)
        with suppress(ValueError):
            self.run.agents.remove(self)
        self._active.end(error)

    def suspend(self) -> None:
        """End an agent that is waiting for a person, before its run knows of the pause.

        `Run.pause` still saves it. Its next start, in this run or the resumed one, isn't a hop.
        """
        self.run._paused.append(pauses.PausedAgent.of(self._turn, self._received))
        self.end()

    def _check_budget(self) -> None:
        """Refuse a transfer while its sender is still there to give the last answer."""
        request = self._active.request
        if request.ledger.checks_budget:
            request.check()
            request.report(request.ledger.check_budget(self._turn), self._active.handle)

    def _repeat(self, arguments: Any) -> Repeat:
        return Repeat(self._turn.repeats, lambda: _as_given(arguments))

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise


class ToolRun:
    """A tool call that the guard has allowed. Run the tool inside ``with`` it, which ends it."""

    def __init__(self, agent: AgentRun, use: GatedCall) -> None:
        self.agent = agent
        self.trace_context = use.handle.context if use.handle else None
        self._gated = use
        self._clearance = use.clearance()
        self.passed_control = False
        """Set it before `end` if the tool turns out to be a handoff, which is no progress."""
        self.failed = False
        """Set it before `end` if the call didn't succeed, though no error reached you."""
        self.paused = False
        """Set it before `end` if the call will start over after a pause. It then counts once."""
        self._block: AbstractContextManager[None]
        agent.tools.append(self)
        use.request.cleared.append(self._clearance)

    def inside(self) -> AbstractContextManager[None]:
        """Make this the current tool call for a block, without ending it afterwards."""
        return self.agent.run.inside(self.agent, self)

    def end(self, error: BaseException | None = None) -> None:
        """End the call, with its ``error`` if it failed. Does nothing a second time."""
        request = self._gated.request
        with request.ledger.lock:
            if self not in self.agent.tools:
                return
            self.agent.tools.remove(self)
            if self._clearance in request.cleared:
                request.cleared.remove(self._clearance)
            # A tool that only wraps an agent is a delegation, and no progress.
            if self.passed_control:
                self._gated.passed_control()
            else:
                request.ledger.tool_ran(self.agent._turn.repeats)
        self._gated.end(error, succeeded=not (self.failed or self.paused))
        if self.paused:
            self._gated.take_back()

    def __enter__(self) -> ToolRun:
        self._block = self.inside()
        self._block.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._block.__exit__(None, None, None)
        self.end(error)


def _reader(arguments: Any, schema: Schema) -> Callable[[], dict[str, Any]]:
    return lambda: from_schema(arguments, schema() if callable(schema) else schema)


def _as_given(arguments: Any) -> Any:
    """A model wrote them, so they are plain data, whatever the framework has made of them since."""
    if arguments is None:  # they aren't known, so this call is like no other
        return object()
    try:
        return to_json(arguments) if isinstance(arguments, Mapping) else json.loads(arguments)
    except (Undecidable, TypeError, ValueError, RecursionError):
        return arguments


class _FrameworkStart(AgentStart):
    exists = True

    def __init__(
        self,
        task: str,
        request: str,
        fixed: bool,
        said: Any,
        picked: bool,
        receivers: Collection[str],
    ) -> None:
        self.task, self.stand_in, self.fixed, self._said = task, request, fixed, said
        self.picked, self.receivers = picked, receivers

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

    def body_of(self, name: str) -> ActiveAgent | None:
        agent = self._agent
        return agent._active if agent and self._tool is None and agent.name == name else None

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
    """Return each guard's innermost open run around the calling code.

    Use it in a hook to which you can't pass the `Run`.
    """
    focuses = (scope.locator for scope in SCOPES.get().values())
    return [
        locator.run for locator in focuses if isinstance(locator, _RunLocator) and locator.run._open
    ]


def current_tools() -> list[ToolRun]:
    """Return each guard's tool call whose ``with`` block this code runs in."""
    focuses = (scope.locator for scope in SCOPES.get().values())
    return [tool for f in focuses if isinstance(f, _RunLocator) and f.exact and (tool := f.tool)]
