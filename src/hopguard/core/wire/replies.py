"""What a called service tells its caller, so that the caller's ledger is as if it had run there."""

from __future__ import annotations

from collections.abc import Hashable

from hopguard.core.errors import Violation
from hopguard.core.ledger import Ledger
from hopguard.core.turns import CallPosition
from hopguard.core.wire import envelope, parts, tallies
from hopguard.core.wire.envelope import BranchState, ContinuedLedger
from hopguard.core.wire.parts import Data


def make(ledger: ContinuedLedger, raised: Violation | None) -> Data:
    """Build the reply. ``raised`` is the violation that ended the call, if any.

    It need not be the request's trip: a blocked tool can end a call, and trips nothing.
    """
    with ledger.lock:
        at = ledger.ending()
        if ledger.last is None or ledger.tripped:
            at = at._replace(after=None, waiting=[])
        # Send only the constraints added during the call. This guard's own stay in this service.
        added = [r.record for r in ledger.constraints.rules if r.key not in ledger.received.keys]
        left = set(parts.pending_in(ledger, ledger.root))
        return {
            "spent": ledger.total - ledger.received_total,
            "constraints": added,
            "tool_ran": ledger.root.repeats.progress > 0,
            "taken": [i for i, pending in enumerate(ledger.offered) if pending not in left],
            "raised": envelope.save_violation(raised) if raised and not ledger.tripped else None,
            "tallies": tallies.save_reply(ledger, at.repeats, ledger.received_tallies),
            **envelope.save_progress(ledger, at),
        }


def take(
    ledger: Ledger, data: Data, position: CallPosition, sent: BranchState, counted: Data
) -> Violation | None:
    """Take in the reply to a call made at ``position``, and return the violation that ended it.

    ``sent`` and ``counted`` are the branch and the tallies as the call took them along.
    """
    with ledger.lock:
        # Add the difference, not the total: parallel calls all started from the same total.
        ledger.catch_up(total=ledger.total + data["spent"])
        envelope.load_rules(ledger, data["constraints"])
        if data["tool_ran"]:
            ledger.tool_ran(position.branch.repeats)
        after = data["after"] and parts.load_turn(ledger, data["after"], position)
        for index in data["taken"]:  # the handoffs that found their receiver over there
            ledger.withdraw(sent.waiting[index], ledger.waiting_in(position.branch))
        if after:
            ledger.begin(after)
            ledger.end(after, failed=False)
        before = position.branch.repeats.said()
        envelope.load_progress(ledger, data, after, position)
        _credit(ledger, position, before)
        tallies.take_reply(ledger, position.branch, data.get("tallies"), counted)
        if saved := data["tripped"] or data["raised"]:
            error = envelope.load_violation(ledger, saved, trips=bool(data["tripped"]))
            return ledger.tripped or error
        return None


def _credit(ledger: Ledger, position: CallPosition, before: dict[Hashable, int]) -> None:
    """Attribute the call's repeats to its agent: if that agent fails, a retry is no repeat."""
    for said, count in position.branch.repeats.said().items():
        if count > before.get(said, 0):
            ledger.credit(position.branch, said)
