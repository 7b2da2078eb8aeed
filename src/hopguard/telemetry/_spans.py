"""One request's spans and measurements. A failure in here is logged and never raised."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol
from weakref import WeakKeyDictionary

from opentelemetry import metrics, trace
from opentelemetry.context import Context, get_current, set_value
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import Span, Tracer, TracerProvider, set_span_in_context

from hopguard.core.errors import ToolBlocked, ToolLoopDetected, UnknownReceiver, Violation
from hopguard.core.ledger import Ledger
from hopguard.core.options import Spans
from hopguard.core.paths import SHOWN, PathNode
from hopguard.core.turns import AgentTurn, Hop
from hopguard.core.witness import Note
from hopguard.telemetry import _names as names
from hopguard.telemetry._contexts import AGENT_KEY as AGENT_KEY
from hopguard.telemetry._contexts import WORKFLOW_KEY, innermost_span
from hopguard.telemetry._control_flow import is_control_flow, is_failure
from hopguard.telemetry._exits import watch_exits
from hopguard.telemetry._failures import captures_content, log_failure, logger
from hopguard.telemetry._flushing import flush_soon
from hopguard.telemetry._handles import DeferredSpan
from hopguard.telemetry._handles import SpanHandle as SpanHandle
from hopguard.telemetry._metrics import Metrics, metrics_for

_LONGEST_NAME = 80  # of a receiver that a model made up
_as_json = json.JSONEncoder(separators=(",", ":")).encode


class Outlets(Protocol):
    """Given the provider that a request would use, each method returns the one to use."""

    def tracers(self, provider: TracerProvider) -> TracerProvider: ...

    def meters(self, provider: MeterProvider) -> MeterProvider: ...


class Providers:
    """A guard's providers. The global ones may come late, so each request looks again."""

    outlets: ClassVar[Outlets | None] = None
    """Set by the launcher, which exports without taking the place of an app's own providers."""

    def __init__(
        self, tracers: TracerProvider | None, meters: MeterProvider | None, spans: Spans = "all"
    ) -> None:
        self.spans = spans
        self.tracers = tracers
        self.meters = meters
        self._last: tuple[TracerProvider, Tracer | None] | None = None
        try:
            watch_exits()
        except Exception as error:
            log_failure("Hooking the server's exit", error)

    def tracer(self, override: TracerProvider | None = None) -> Tracer | None:
        provider = override or self.tracers or trace.get_tracer_provider()
        last = self._last
        if last is None or last[0] is not provider:
            idle = isinstance(provider, (trace.ProxyTracerProvider, trace.NoOpTracerProvider))
            last = self._last = provider, None if idle else provider.get_tracer("hopguard")
        return last[1]


class RequestRecorder:
    def __init__(
        self,
        providers: Providers,
        ledger: Ledger,
        conversation_id: str | None,
        override: TracerProvider | None = None,
    ) -> None:
        self._ledger = ledger
        self._guard = ledger.policy.name
        self._common = {names.WORKFLOW_NAME: self._guard}
        if conversation_id is not None:
            self._common[names.CONVERSATION_ID] = conversation_id
        self._unknown: set[str] = set()
        self._ping_pong = self._paused = False
        self._blocked: set[str | None] = set()
        self._on_workflow: Violation | None = None  # a violation that no other span shows
        # A handoff's span goes under its sender's, even if the sender has ended by then.
        self._parents: WeakKeyDictionary[AgentTurn, Context] = WeakKeyDictionary()
        self._provider = override or providers.tracers
        self._meters: MeterProvider | None = None
        # The pytest plugin's provider needs every step, whatever the app exports.
        self._every_step = providers.spans == "all" or override is not None
        self.workflow: SpanHandle | None = None
        self.tracer: Tracer | None = None
        self._metrics: Metrics | None = None
        outlets = providers.outlets
        try:
            if outlets is not None:
                self._provider = outlets.tracers(self._tracers())
            self.tracer = providers.tracer(self._provider)
        except Exception as error:
            log_failure("The tracer provider", error)
        try:
            self._meters = providers.meters or metrics.get_meter_provider()
            if outlets is not None:
                self._meters = outlets.meters(self._meters)
            self._metrics = metrics_for(self._meters)
        except Exception as error:
            log_failure("The meter provider", error)
        self.captures = self.tracer is not None and captures_content()

    def open(self, parent: Context | None, lent: Span | None = None) -> None:
        if self.tracer is None:
            return
        attributes = {**self._common, names.OPERATION: names.INVOKE_WORKFLOW}
        attributes[names.MODE] = self._ledger.policy.mode
        if self.captures:
            attributes[names.REQUEST_TEXT] = self._ledger.text
        if not self._every_step:
            attributes[names.SPANS] = "handoffs"
        self.workflow = handle = self._start(
            f"{names.INVOKE_WORKFLOW} {self._guard}", attributes, parent, lent
        )
        if handle and not self._every_step:
            handle.context = set_value(WORKFLOW_KEY, handle.span, handle.context)
        if handle and handle.is_recording():
            self._ledger.call_witness()

    def mark_separate(self) -> None:
        """This run did not join the request around it, since it may be serving another user."""
        if self.workflow is not None:
            self.workflow.set(names.SEPARATE, True)

    def mark_paused(self, paused: bool = True) -> None:
        """Mark a run that waits for a person without raising. Pass ``False`` when it resumes."""
        self._paused = paused

    def close(self, error: BaseException | None, answered: bool = False) -> None:
        ledger = self._ledger
        if handle := self.workflow:
            first = min(
                ledger.violations,
                key=lambda v: (v.outcome == "corrected", isinstance(v, ToolBlocked)),
                default=None,
            )
            if worst := ledger.tripped or self._on_workflow or first:
                handle.update({names.VIOLATION: worst.rule, names.OUTCOME: worst.outcome})
                handle.broke_a_rule(self._tracers())
            if ledger.tripped is not None and ledger.tripped.path:
                handle.set(names.PATH, self._show(ledger.tripped.path))
            elif ledger.longest is not None:
                handle.set(names.PATH, self._path(ledger.longest))
            if self._ping_pong:
                handle.set(names.PING_PONG, True)
            if answered:
                handle.set(names.LAST_ANSWER, True)
            if ledger.tripped is None and (early := _early_end(error, self._paused)):
                handle.set(early, True)
            handle.set(names.TOTAL_HOPS, ledger.total)
            handle.set(names.DEPTH, ledger.depth)
            usage = ledger.usage
            handle.update(_used(usage.model_calls, usage.tool_calls, usage.tokens))
            if note := ledger.last_note():
                handle.set(names.REPLAY, _as_json(note))
            handle.end(ledger.tripped or error)
        if self._metrics:
            used = ledger.limits.share_used(ledger.depth, ledger.total)
            self._measure(self._metrics.request, ledger.total, used)

    def agent(
        self, turn: AgentTurn, parent: Context | None, lent: Span | None
    ) -> SpanHandle | None:
        if not turn.known:
            self._unknown.add(turn.agent)
        elif self._unknown:
            # It does exist: an earlier sender just couldn't reach it.
            self._unknown.discard(turn.agent)
        if self.tracer is None:
            return None
        self._ledger.note_turn(turn)
        label = turn.agent if turn.known else names.UNKNOWN
        attributes = {
            **self._common,
            names.OPERATION: names.INVOKE_AGENT,
            names.AGENT_NAME: label,
            names.HOP: turn.node.hop,
            names.PATH: self._path(turn.node),
            names.DIGEST: turn.constraints.digest,
        }
        handle = self._step(f"{names.INVOKE_AGENT} {label}", attributes, parent, lent)
        if handle:
            handle.context = self._parents[turn] = set_value(AGENT_KEY, label, handle.context)
        return handle

    def agent_ending(self, handle: SpanHandle, turn: AgentTurn, verbatim: str) -> None:
        calls, tokens = (last.number, last.tokens) if (last := turn.model_turn) else (0, 0)
        handle.update({names.VERBATIM: verbatim, **_used(calls, turn.tool_calls, tokens)})
        if turn.note is not None:
            handle.set(names.REPLAY, _as_json(turn.note))

    def stray(self, agent: str, parent: Context | None) -> SpanHandle | None:
        """Record an agent that was called outside any request."""
        if not self._ledger.policy.knows(agent):
            self._unknown.add(agent)
        label = self._label(agent)
        attributes = {**self._common, names.OPERATION: names.INVOKE_AGENT, names.AGENT_NAME: label}
        return self._start(f"{names.INVOKE_AGENT} {label}", attributes, parent)

    def handoff(self, hop: Hop) -> SpanHandle | None:
        sender, receiver = hop.sender.agent, hop.node.agent
        if not hop.known and receiver != sender:
            self._unknown.add(receiver)
        elif hop.known and self._unknown:
            # It does exist: an earlier sender just couldn't reach it.
            self._unknown.discard(receiver)
        if self.tracer is None:
            return None
        sender, parent = self._label(sender), self._parents.get(hop.sender)
        attributes: dict[str, Any] = {
            **self._common,
            names.OPERATION: names.HANDOFF,
            names.AGENT_NAME: sender,
            names.SENDER: sender,
            names.RECEIVER: receiver if hop.known else receiver[:_LONGEST_NAME],
            names.KIND: hop.kind,
            names.HOP: hop.node.hop,
            names.PATH: self._path(hop.node),
        }
        if hop.ping_pong:
            attributes[names.PING_PONG] = self._ping_pong = True
        if hop.fixed:
            attributes[names.FIXED] = True
        if hop.note is not None:
            attributes[names.REPLAY] = _as_json(hop.note)
        if self.captures:
            reason, task = map(self._ledger.words.scrub, hop.message[:2])
            attributes.update({names.REASON: reason, names.TASK: task})
        return self._start(
            f"{names.HANDOFF} {sender} -> {self._label(receiver)}", attributes, parent, leaf=True
        )

    def hop_made(self, hop: Hop) -> None:
        if self._metrics:
            edge = self._label(hop.sender.agent), self._label(hop.node.agent)
            self._measure(self._metrics.handoff, *edge)

    def tool(
        self, tool: str, turn: AgentTurn | None, parent: Context | None, lent: Span | None = None
    ) -> SpanHandle | None:
        if self.tracer is None:
            return None
        attributes = {
            **self._common,
            names.OPERATION: names.EXECUTE_TOOL,
            names.TOOL_NAME: tool,
            names.HOP: turn.node.hop if turn else 0,
        }
        if turn is not None:
            attributes[names.AGENT_NAME] = turn.agent if turn.known else names.UNKNOWN
        if not self._every_step and parent is not None:
            # The other tracer's span for this call.
            parent = set_span_in_context(innermost_span(parent), parent)
        return self._step(f"{names.EXECUTE_TOOL} {tool}", attributes, parent, lent)

    def tool_ending(
        self, handle: SpanHandle, aliases: Sequence[str], note: Note | None, ran: bool
    ) -> None:
        if aliases:
            handle.set(names.TOOL_ALIASES, _as_json(aliases))
        if note is not None and (witness := self._ledger.witness) is not None:
            handle.set(names.REPLAY, _as_json({**note, "ran": witness.moment()} if ran else note))

    def violation(self, violation: Violation, handle: SpanHandle | None) -> None:
        if handle is not None:
            if handle is self.workflow:
                self._on_workflow = violation
            handle.broke_a_rule(self._tracers())
            # Outside a request, a deferred span is the first of its trace.
            violation.trace_id = violation.trace_id or self._ledger.trace_id
            handle.set(names.VIOLATION, violation.rule)
            handle.set(names.MODE, violation.mode)
            handle.set(names.OUTCOME, violation.outcome)
            if violation.path:
                handle.set(names.PATH, self._show(violation.path))
            if violation.constraint_ids:
                handle.set(names.CONSTRAINT, ",".join(violation.constraint_ids))
        if self._metrics:
            unknown = isinstance(violation, UnknownReceiver)
            edge = (
                self._label(violation.sender),
                names.UNKNOWN if unknown else self._label(violation.receiver),
            )
            facts = {"rule": violation.rule, "mode": violation.mode, "outcome": violation.outcome}
            if isinstance(violation, (ToolBlocked, ToolLoopDetected)):
                facts |= {
                    "tool": self._tool_label(violation),
                    "constraint": ",".join(violation.constraint_ids) or names.NOBODY,
                }
            self._measure(self._metrics.violation, *edge, facts)
            flush_soon(self._meters)
        traced = f", trace {violation.trace_id}" if violation.trace_id else ""
        logger.warning(
            "%s in guard %r (%s%s): %s",
            *(violation.rule, self._guard, _how(violation), traced, violation.summary),
        )

    def _tracers(self) -> TracerProvider:
        return self._provider or trace.get_tracer_provider()

    def _borrows(self) -> bool:
        """Whether a framework's spans can be reused: they only go to the global provider."""
        return self._provider in (None, trace.get_tracer_provider())

    def _label(self, agent: str | None) -> str:
        if agent is None:
            return names.NOBODY
        return names.UNKNOWN if agent in self._unknown else agent

    def _tool_label(self, violation: Violation) -> str:
        """Return the tool's name if it is known to exist, since a model may make names up."""
        tool = violation.tool
        if isinstance(violation, ToolBlocked):
            self._blocked.add(tool)
        exists = tool in self._blocked or tool in self._ledger.tool_log.started
        return tool if tool and exists else names.UNKNOWN

    def _path(self, node: PathNode) -> str:
        return self._show(node.names(SHOWN)) if self._unknown else node.show()

    def _show(self, path: tuple[str, ...]) -> str:
        if self._unknown:
            path = tuple(map(self._label, path[-SHOWN:]))
        return " > ".join(path[-SHOWN:])

    def _measure(self, instrument: Callable[..., None], *values: Any) -> None:
        try:
            instrument(self._guard, *values)
        except Exception as error:
            log_failure("Recording a metric", error)

    def _step(
        self, name: str, attributes: dict[str, Any], parent: Context | None, lent: Span | None
    ) -> SpanHandle | None:
        """Start an agent's or a tool's span, or put it off until the step breaks a rule."""
        if self._every_step:
            return self._start(name, attributes, parent, lent)
        above = inside = get_current() if parent is None else parent
        if lent is not None and self._borrows() and lent.is_recording():
            inside = set_span_in_context(lent, above)
        return DeferredSpan(
            inside, lambda began: self._start(name, attributes, above, lent, leaf=True, began=began)
        )

    def _start(
        self,
        name: str,
        attributes: dict[str, Any],
        parent: Context | None,
        lent: Span | None = None,
        leaf: bool = False,
        began: int | None = None,
    ) -> SpanHandle | None:
        if self.tracer is None:
            return None
        handle = SpanHandle()
        try:
            if lent is not None and self._borrows() and lent.is_recording():
                lent.update_name(name)
                lent.set_attributes(attributes)
                handle.span, handle.lent = lent, True
            else:
                handle.span = self.tracer.start_span(
                    name, parent, attributes=attributes, start_time=began
                )
            if not leaf:
                handle.context = set_span_in_context(handle.span, parent)
            if self._ledger.trace_id is None and (ids := handle.span.get_span_context()).is_valid:
                self._ledger.set_trace(trace.format_trace_id(ids.trace_id))
        except Exception as error:
            log_failure("Starting a span", error)
            return None
        return handle


def _early_end(error: BaseException | None, paused: bool) -> str | None:
    """The attribute for a request that neither finished nor failed."""
    if paused and not is_failure(error):  # a reader may drop its stream at the question
        return names.PAUSED
    if error is None or is_failure(error) or (isinstance(error, SystemExit) and not error.code):
        return None
    return names.PAUSED if is_control_flow(error) else names.CANCELLED


def _used(model_calls: int, tool_calls: int, tokens: int) -> dict[str, int]:
    return {names.MODEL_CALLS: model_calls, names.TOOL_CALLS: tool_calls, names.TOKENS: tokens}


def _how(violation: Violation) -> str:
    recovered = violation.outcome in ("corrected", "fallback")
    return f"{violation.mode}, {violation.outcome}" if recovered else violation.mode
