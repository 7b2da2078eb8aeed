"""A ledger as plain data, and back again. docs/envelope.md describes the format."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from hopguard.core import errors, positions
from hopguard.core.constraints import Rule, canonical
from hopguard.core.errors import Violation
from hopguard.core.ledger import Ledger
from hopguard.core.paths import Repeats
from hopguard.core.policy import Policy
from hopguard.core.positions import Data
from hopguard.core.turns import Arrival, Branch, Hop, Offer, Place, Turn

_LIMITS = ("max_hops", "max_total_hops", "max_repeats")
_FACTS = (
    *("summary", "rule", "sender", "receiver", "hop", "path"),
    *("trace_id", "constraint_ids", "tool", "ping_pong"),
)
_LONGEST_MESSAGE = 2000  # a reply is a header, and a message may quote a reason of any length


class Position(NamedTuple):
    """Where a request stands on one branch."""

    inside: Turn | None  # the agent that is running
    after: Turn | None  # the last one that finished
    waiting: list[Offer]
    repeats: Repeats


def position(ledger: Ledger, place: Place, *, every_offer: bool = False) -> Position:
    """A call takes along the last agent's handoffs. Those of other branches stay here."""
    branch, after = place.branch, place.stand.turn
    with ledger.lock:
        offers = positions.offers_in(ledger, branch)
    waiting = [offer for offer in offers if every_offer or offer.sender is after]
    return Position(branch.within, after, waiting, branch.repeats)


def save(ledger: Ledger, at: Position, *, pause: bool) -> Data:
    """After a ``pause`` the same agent may run again, so it keeps what its sender told it."""
    with ledger.lock:
        return {
            "text": ledger.text,
            "earlier": list(ledger.earlier),
            "constraints": [rule.record for rule in ledger.block.rules],
            "limits": {name: getattr(ledger, name) for name in _LIMITS},
            "total": ledger.total,
            "inside": at.inside and positions.save_turn(ledger, at.inside, note=pause),
            **save_progress(ledger, at, pause=pause),
        }


def save_progress(ledger: Ledger, at: Position, *, pause: bool = False) -> Data:
    """Save the fields that an envelope and a reply share."""
    return {
        "longest": ledger.longest and positions.save_step(ledger.longest),
        "depth": ledger.depth,
        "after": at.after and positions.save_turn(ledger, at.after, note=pause),
        "waiting": [positions.save_offer(ledger, offer, at.after) for offer in at.waiting],
        "repeats": positions.save_repeats(at.repeats),
        "observed": sorted(ledger.observed),
        "tripped": ledger.tripped and save_violation(ledger.tripped),
    }


def load_progress(ledger: Ledger, data: Data, after: Turn | None, place: Place) -> list[Offer]:
    """Enter what `save_progress` saved, but for ``after`` and ``tripped``. Returns the handoffs."""
    if data["longest"]:
        longest = ledger.retrace(**data["longest"])
        if ledger.longest is None or longest.hop > ledger.longest.hop:
            ledger.longest = longest
    ledger.depth = max(ledger.depth, data["depth"])
    ledger.observed.update(data["observed"])
    positions.load_repeats(place.branch.repeats, data["repeats"])
    waiting = ledger.waiting_in(place.branch)
    offers = [positions.load_offer(ledger, saved, after, place) for saved in data["waiting"]]
    for offer in offers:
        waiting.setdefault(offer.hop.step.agent if offer.hop else None, []).append(offer)
    return offers


def load_rules(ledger: Ledger, records: Iterable[Data]) -> None:
    # Those that this side has too are compiled already.
    ledger.tighten([Rule(r) for r in records if canonical(r) not in ledger.block.keys])


def save_violation(error: Violation) -> Data:
    known = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {
        "type": next(known).__name__,
        "message": str(error) if len(str(error)) <= _LONGEST_MESSAGE else error.summary,
        **{name: getattr(error, name) for name in _FACTS},
    }


def load_violation(ledger: Ledger, data: Data, *, trips: bool) -> Violation:
    """Enter a violation that another process has already recorded."""
    kind = getattr(errors, data["type"], None)
    if not (isinstance(kind, type) and issubclass(kind, Violation)):
        kind = Violation  # one that a later release added
    error = kind(data["message"], mode=ledger.policy.mode, **{name: data[name] for name in _FACTS})
    ledger.violations.append(error)
    if trips and error.mode == "enforce" and ledger.tripped is None:
        ledger.tripped = error
    return error


class Continued(Ledger):
    """A ledger that another process began. The stricter limits hold, and all the constraints.

    With ``called``, an agent that was running there is waiting for this side, so agents that start
    here are its delegations. Without it that agent has paused, and they follow it.
    """

    def __init__(self, policy: Policy, data: Data, *, called: bool, tag: Any = None) -> None:
        super().__init__(policy, data["text"], data["earlier"])
        load_rules(self, data["constraints"])
        self.received = self.block
        for name in _LIMITS:
            limits = (getattr(self, name), data["limits"][name])
            setattr(self, name, min((n for n in limits if n is not None), default=None))
        self.total = self.received_total = data["total"]
        inside = data["inside"] and positions.load_turn(self, data["inside"], Place(self.root))
        if inside:
            inside.tag = tag
        self.root = _Trunk(self.root.repeats, inside if called else None)
        after = data["after"] and positions.load_turn(self, data["after"], Place(self.root))
        if start := after if called else inside or after:
            self.root.move(start)
        self.last: Turn | None = None  # of the agents that this side's own code called
        self.offered = load_progress(self, data, after, Place(self.root))
        if data["tripped"]:
            load_violation(self, data["tripped"], trips=True)

    def arrive(
        self, agent: str, place: Place, call: Arrival
    ) -> tuple[Turn, Hop | None, list[Violation]]:
        turn, hop, faults = super().arrive(agent, place, call)
        turn.first = False  # whatever it was told came from the other side, not from the user
        return turn, hop, faults

    def end(self, turn: Turn, *, failed: bool) -> None:
        super().end(turn, failed=failed)
        if turn.place.branch.within is self.root.within:
            self.last = turn

    def ending(self) -> Position:
        """Return where this side's work has left the request, whichever thread did it."""
        with self.lock:
            after = self.last or self.root.stand.turn
            waiting = [o for o in positions.offers_in(self, self.root) if o.sender is after]
            repeats = self.last.repeats if self.last else self.root.repeats
            return Position(self.root.within, after, waiting, repeats)

    def onward(self) -> Position:
        """Return the start of what follows this side's work, as the next task of a chain does."""
        at = self.ending()
        return at._replace(inside=None) if self.last else at


class _Trunk(Branch):
    """A server runs an endpoint in a task or thread of its own, which is still the same line."""

    __slots__ = ()

    def fork(self, after: Turn | None) -> Branch:
        branch = super().fork(after)
        for said, count in self.repeats.said().items():
            branch.repeats.add(said, count)
        return branch
