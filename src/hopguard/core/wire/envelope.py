"""A ledger as plain data, and back again. docs/envelope.md describes the format."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hopguard.core import errors
from hopguard.core.constraints import Rule, canonical
from hopguard.core.corrections import ANSWERABLE
from hopguard.core.errors import Violation
from hopguard.core.ledger import Ledger
from hopguard.core.limits import HopLimits
from hopguard.core.paths import Repeats
from hopguard.core.policy import Policy
from hopguard.core.turns import AgentStart, AgentTurn, Branch, CallPosition, Hop, PendingHandoff
from hopguard.core.wire import parts, tallies
from hopguard.core.wire.parts import Data

_FACTS = (
    *("summary", "rule", "sender", "receiver", "hop", "path"),
    *("trace_id", "constraint_ids", "tool", "ping_pong"),
)
_LONGEST_MESSAGE = 2000  # a reply is a header, and a message may quote a reason of any length


class BranchState(NamedTuple):
    """Where a request stands on one branch."""

    inside: AgentTurn | None  # the agent that is running
    after: AgentTurn | None  # the last one that finished
    waiting: list[PendingHandoff]
    repeats: Repeats


def branch_state(
    ledger: Ledger, position: CallPosition, *, every_pending: bool = False
) -> BranchState:
    """Return a branch's state. Unless ``every_pending``, only its last agent's handoffs are in."""
    branch, after = position.branch, position.tip.turn
    with ledger.lock:
        handoffs = parts.pending_in(ledger, branch)
    waiting = [pending for pending in handoffs if every_pending or pending.sender is after]
    return BranchState(branch.within, after, waiting, branch.repeats)


def save(ledger: Ledger, at: BranchState, *, pause: bool) -> Data:
    """Return the ledger as data. For a ``pause``, keep each agent's message: it may run again."""
    version = tallies.version_for(ledger)
    with ledger.lock:
        return {
            "v": version,
            **({"options": tallies.save_options(ledger)} if version > 1 else {}),
            "text": ledger.text,
            "earlier": [turn.text for turn in ledger.restorable(at.inside or at.after)[:-1]],
            "words": {
                "found": ledger.words.found,
                "edited": ledger.words.request.edited,
                "withheld_from": sorted(ledger.words.withheld_from),
            },
            "constraints": save_rules(ledger.constraints.rules, version),
            "limits": ledger.limits._asdict(),
            "total": ledger.total,
            "inside": at.inside and parts.save_turn(ledger, at.inside, message=pause),
            "tallies": tallies.save(ledger, at.repeats),
            **save_progress(ledger, at, pause=pause),
        }


def save_progress(ledger: Ledger, at: BranchState, *, pause: bool = False) -> Data:
    """Save the fields that an envelope and a reply share."""
    return {
        "longest": ledger.longest and parts.save_node(ledger.longest),
        "depth": ledger.depth,
        "after": at.after and parts.save_turn(ledger, at.after, message=pause),
        "waiting": [parts.save_pending(ledger, pending, at.after) for pending in at.waiting],
        "repeats": parts.save_repeats(at.repeats),
        "observed": sorted(ledger.observed),
        "tripped": ledger.tripped and save_violation(ledger.tripped),
    }


def load_progress(
    ledger: Ledger, data: Data, after: AgentTurn | None, position: CallPosition
) -> list[PendingHandoff]:
    """Load what `save_progress` saved, except ``after`` and ``tripped``. Return the handoffs."""
    longest = data["longest"] and ledger.retrace(**data["longest"])
    ledger.catch_up(depth=data["depth"], longest=longest, observed=data["observed"])
    parts.load_repeats(position.branch.repeats, data["repeats"])
    handoffs = [parts.load_pending(ledger, saved, after, position) for saved in data["waiting"]]
    for pending in handoffs:
        ledger.leave_waiting(pending, position.branch)
    return handoffs


def save_rules(rules: Iterable[Rule], version: int) -> list[Data]:
    """Return the rules as data. Version 1 leaves out conditions on ``ran`` and ``started``.

    An old service can't compile those, and a guard that only observes mustn't make it fail.
    """
    return [rule.record for rule in rules if version > 1 or not rule.reads_tool_log]


def load_rules(ledger: Ledger, records: Iterable[Data]) -> None:
    # Compile only the rules that this side doesn't have yet.
    ledger.tighten([Rule(r) for r in records if canonical(r) not in ledger.constraints.keys])


def save_violation(error: Violation) -> Data:
    known = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {
        "type": next(known).__name__,
        "message": str(error) if len(str(error)) <= _LONGEST_MESSAGE else error.summary,
        "outcome": error.outcome,
        **{name: getattr(error, name) for name in _FACTS},
    }


def load_violation(ledger: Ledger, data: Data, *, trips: bool) -> Violation:
    """Take in a violation that another process has already recorded."""
    kind = getattr(errors, data["type"], None)
    if not (isinstance(kind, type) and issubclass(kind, Violation)):
        kind = Violation  # one that a later release added
    error = kind(data["message"], mode=ledger.policy.mode, **{name: data[name] for name in _FACTS})
    error.outcome = data.get("outcome", error.outcome)
    ledger.adopt(error, trips=trips)
    return error


class ContinuedLedger(Ledger):
    """A ledger that another process began. The stricter limits hold, and all the constraints.

    With ``called``, an agent that was running there is waiting for this side, so agents that start
    here are its delegations. Otherwise that agent has paused, and agents here follow it.
    """

    def __init__(self, policy: Policy, data: Data, *, called: bool) -> None:
        words = data.get("words", {})  # older releases don't send it
        super().__init__(policy, data["text"], data["earlier"], found=words.get("found", False))
        self.words.request.edited = words.get("edited", False)
        self.words.withheld_from.update(words.get("withheld_from", ()))
        self.words.redact_to_compare = policy.redact
        load_rules(self, data["constraints"])
        self.received = self.constraints
        self.limits = self.limits.stricter(HopLimits(*map(data["limits"].get, HopLimits._fields)))
        self.total = self.received_total = data["total"]
        self.received_tallies: Data | None = data.get("tallies")
        self.least_version = data["v"]  # a guard that only observes still passes everything on
        if "options" in data:
            tallies.load_options(self, data["options"])
        if called and data.get("answers"):
            self.expect_answer("the caller", ANSWERABLE)
        inside = data["inside"] and parts.load_turn(self, data["inside"], CallPosition(self.root))
        self.root = self._trunk = _Trunk(self.root.repeats, inside if called else None)
        after = data["after"] and parts.load_turn(self, data["after"], CallPosition(self.root))
        if start := after if called else inside or after:
            self.root.move(start)
            if self.root.within is None:
                self.inherited = start.own.inherited
        # The last agent to end, of those that this side's own code called.
        self.last: AgentTurn | None = None
        self.offered = load_progress(self, data, after, CallPosition(self.root))
        tallies.load(self, self.root.repeats, self.received_tallies, paused=not called)
        if data["tripped"]:
            load_violation(self, data["tripped"], trips=True)

    def arrive(
        self, agent: str, position: CallPosition, start: AgentStart
    ) -> tuple[AgentTurn, Hop | None, list[Violation]]:
        turn, hop, violations = super().arrive(agent, position, start)
        turn.first = False  # whatever it was told came from the other side, not from the user
        return turn, hop, violations

    def end(self, turn: AgentTurn, *, failed: bool) -> None:
        super().end(turn, failed=failed)
        if turn.position.branch.within is self.root.within:
            self.last = turn

    def ending(self) -> BranchState:
        """Return where this side's work has left the request, whichever thread did it."""
        with self.lock:
            after = self.last or self.root.tip.turn
            waiting = [o for o in parts.pending_in(self, self.root) if o.sender is after]
            repeats = self.last.repeats if self.last else self.root.repeats
            if self.last is None and (endpoint := self._trunk.first_fork):
                for call, count in endpoint.repeats.calls.said().items():
                    repeats.calls.raise_to(call, count)
            return BranchState(self.root.within, after, waiting, repeats)

    def onward(self) -> BranchState:
        """Return the start of what follows this side's work, as the next task of a chain does."""
        at = self.ending()
        return at._replace(inside=None) if self.last else at


class _Trunk(Branch):
    """A continued request's root branch. Its forks start with its counts of repeats.

    A server runs an endpoint in a task or thread of its own, but that is still the same work.
    """

    first_fork: Branch | None = None

    def fork(self, after: AgentTurn | None) -> Branch:
        branch = super().fork(after)
        self.first_fork = self.first_fork or branch
        for said, count in self.repeats.said().items():
            branch.repeats.add(said, count)
        for call, count in self.repeats.calls.said().items():
            branch.repeats.calls.add(call, count)
        return branch
