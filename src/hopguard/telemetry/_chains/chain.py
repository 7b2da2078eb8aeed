"""A request as its spans tell it: the model behind the exporter, the commands and the plugin."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hopguard.core import errors
from hopguard.core.corrections import ANSWERABLE
from hopguard.telemetry import _names as names

SCOPE = "hopguard"
GUARD_ERRORS = frozenset(
    name
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, errors.Violation)
)
TOOL_RULES = ("tool_blocked", "tool_not_allowed")  # they refuse one call, and end no request

SpanKey = tuple[str, str]  # trace ID, span ID
Kind = Literal["request", "agent", "handoff", "tool"]
ChainOutcome = Literal[
    "finished", "paused", "cancelled", "stopped", "last_answer", "failed", "incomplete"
]

_KINDS: dict[str, tuple[Kind, str]] = {
    names.INVOKE_WORKFLOW: ("request", names.WORKFLOW_NAME),
    names.INVOKE_AGENT: ("agent", names.AGENT_NAME),
    names.HANDOFF: ("handoff", names.RECEIVER),
    names.EXECUTE_TOOL: ("tool", names.TOOL_NAME),
}


class Consumption(NamedTuple):
    model_calls: int
    tool_calls: int
    tokens: int


@dataclass(frozen=True, slots=True)
class Step:
    """One of hopguard's spans. `name` is the guard, the agent, the receiver or the tool."""

    kind: Kind
    name: str
    agent: str = ""  # who was in control
    guard: str = ""
    hop: int | None = None
    delegation: bool = False
    fixed: bool = False
    ping_pong: bool = False
    verbatim: str = ""
    # What enforcing would add, or None if the span doesn't say. Steps that differ only in this
    # are drawn alike, so they are equal.
    would_add: int | None = field(default=None, compare=False)
    would_add_words: bool = field(default=False, compare=False)
    approval: str = ""
    violation: str = ""
    outcome: str = ""  # of the violation
    constraints: tuple[str, ...] = ()
    observed: bool = False
    failed: bool = False
    error: str = ""
    path: str = ""
    hops: int = 0
    depth: int = 0
    spent: Consumption | None = field(default=None, compare=False)  # None if the span doesn't say
    last_answer: bool = False
    paused: bool = False
    cancelled: bool = False
    separate: bool = False
    handoffs_only: bool = False  # an agent or a tool has a span only if it broke a rule
    # JSON that only a replay reads, or empty.
    note: str = field(default="", compare=False)
    aliases: str = field(default="", compare=False)
    arguments: str = field(default="", compare=False, repr=False)

    @property
    def refused(self) -> bool:
        """Whether the guard stopped this step, as opposed to only recording it."""
        return self.outcome not in ("", "observed")


@dataclass(frozen=True, slots=True)
class Span:
    """A span from any source. Another library's has no `step`, and only links ours together."""

    trace_id: str
    span_id: str
    parent_id: str
    start: int  # nanoseconds
    end: int
    step: Step | None

    @property
    def key(self) -> SpanKey:
        return self.trace_id, self.span_id


@dataclass(frozen=True)
class Chain:
    """One request. `request` is None for steps outside any, or whose workflow span is missing."""

    guard: str
    trace_id: str
    span_id: str  # of the workflow span
    start: int
    request: Step | None
    outline: tuple[tuple[int, Step], ...]  # each step after its parent, with its nesting level

    def steps(self, kind: Kind) -> list[Step]:
        return [step for _, step in self.outline if step.kind == kind]

    @property
    def path(self) -> str:
        if self.request:
            return self.request.path
        steps = self.steps("agent") + [s for s in self.steps("handoff") if not s.refused]
        furthest = max(steps, key=lambda step: step.hop or 0, default=None)
        return furthest.path if furthest else ""

    @property
    def first_agent(self) -> str:
        if self.request and self.request.handoffs_only:
            senders = (step.agent for step in self.steps("handoff"))
            return next(senders, self.path.partition(" > ")[0])
        return next((step.name for step in self.steps("agent")), "")

    @property
    def violations(self) -> list[Step]:
        """The steps that broke a rule, plus the request if it has a violation that none shows."""
        found = [step for _, step in self.outline if step.violation]
        if (request := self.request) and request.violation:
            shown = {step.outcome for step in found if step.violation == request.violation}
            stops = request.outcome in ("stopped", "fallback")
            if not shown or (stops and request.outcome not in shown):
                found.append(request)
        return found

    @property
    def limit_hit(self) -> str:
        """The first rule against loops that it broke: a limit on hops, repeats or spending."""
        return next((s.violation for s in self.violations if s.violation in ANSWERABLE), "")

    @property
    def outcome(self) -> ChainOutcome:
        """How the request ended: `stopped` by the guard, or `failed` with an error of its own.

        `last_answer` is a stop that ended in the guard's `fallback_message`.
        """
        if self.request is None:
            outside = any(s.refused and s.violation == "no_request" for s in self.violations)
            return "stopped" if outside else "incomplete"
        if self.request.last_answer:
            return "last_answer"
        if self.request.failed and self.request.error in GUARD_ERRORS:
            return "stopped"
        if self.request.paused:  # a framework may mark the span that it lent as failed
            return "paused"
        if self.request.cancelled:
            return "cancelled"
        return "failed" if self.request.failed else "finished"


def read_step(scope: str, attributes: Mapping[str, object], failed: bool) -> Step | None:
    """Returns None for anyone else's span: frameworks emit `invoke_agent` spans of their own.

    Raises ValueError for a count that is not a number.
    """
    # Not the span's name, which a collector may rewrite.
    known = _KINDS.get(str(attributes.get(names.OPERATION)))
    # A span that a framework lent to its adapter has that framework's scope, and our attributes.
    if known is None or (scope != SCOPE and not any(k.startswith("hopguard.") for k in attributes)):
        return None
    kind, name_key = known

    def text(key: str) -> str:
        return str(attributes.get(key, ""))

    # The Zipkin protocol turns every value into a string, so all are read through their text.
    def flag(key: str) -> bool:
        return text(key).lower() == "true"

    def count(key: str) -> int:
        value = text(key).removesuffix(".0") or "0"
        if not value.isdecimal():
            raise ValueError(f"{key} is {value[:40]!r}, not a count")
        return int(value)

    rule, observed = text(names.VIOLATION), text(names.MODE) == "observe"
    # The spans of an older hopguard have no outcome.
    usual = "observed" if observed else "blocked" if rule in TOOL_RULES else "stopped"
    used = names.MODEL_CALLS, names.TOOL_CALLS, names.TOKENS
    return Step(
        kind=kind,
        name=text(name_key),
        agent=text(names.SENDER) or text(names.AGENT_NAME),
        guard=text(names.WORKFLOW_NAME),
        hop=count(names.HOP) if names.HOP in attributes else None,
        delegation=text(names.KIND) == "delegation",
        fixed=flag(names.FIXED),
        ping_pong=flag(names.PING_PONG),
        verbatim=text(names.VERBATIM),
        would_add=count(names.WOULD_ADD) if names.WOULD_ADD in attributes else None,
        would_add_words=flag(names.WOULD_ADD_WORDS),
        approval=text(names.APPROVAL),
        violation=rule,
        outcome=(text(names.OUTCOME) or usual) if rule else "",
        constraints=tuple(filter(None, text(names.CONSTRAINT).split(","))),
        observed=observed,
        failed=failed or names.ERROR_TYPE in attributes,  # a lent span's owner may reset its status
        error=text(names.ERROR_TYPE),
        path=text(names.PATH),
        hops=count(names.TOTAL_HOPS),
        depth=count(names.DEPTH),
        spent=Consumption(*map(count, used)) if names.TOOL_CALLS in attributes else None,
        last_answer=flag(names.LAST_ANSWER),
        paused=flag(names.PAUSED),
        cancelled=flag(names.CANCELLED),
        separate=flag(names.SEPARATE),
        handoffs_only=text(names.SPANS) == "handoffs",
        note=text(names.REPLAY),
        aliases=text(names.TOOL_ALIASES),
        arguments=text(names.TOOL_ARGUMENTS),
    )
