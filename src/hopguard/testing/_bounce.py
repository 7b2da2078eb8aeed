"""The fault in which an agent hands every request back to its sender."""

from __future__ import annotations

from typing import Any

from hopguard._acting import Acting, start
from hopguard._session import Session
from hopguard.core.records import Handoff
from hopguard.core.turns import Arrival
from hopguard.testing._fault import Fault

REASON = "bounced back by hopguard.testing"


class BounceBack(Fault):
    """Under `guard.run`, the agent's result gives way to a handoff, and both agents run again.

    Nobody else's loop can be made to follow a handoff that its agent didn't return. There the
    exchange is played on the request's ledger as the agent starts, until the guard objects.
    """

    def __init__(self, by: str) -> None:
        super().__init__("bounce_back", f"no agent {by!r} was handed a request")
        self._by = by
        self._called: set[Session] = set()  # where guard.run is about to start the agent
        self._followed: set[Acting] = set()
        self._played: set[Session] = set()

    def looping(self, session: Session, agent: str) -> None:
        if agent == self._by:
            self._called.add(session)

    def prompt(self, receiver: Acting, prompt: Any) -> Any:
        session, turn = receiver.session, receiver.turn
        if turn.agent != self._by:
            return prompt
        followed = session in self._called
        self._called.discard(session)
        if turn.sender is None or turn.note.violation is not None:  # an entry, or the fallback
            return prompt
        self.injected = True
        if followed:
            self._followed.add(receiver)
        elif session not in self._played:
            self._played.add(session)
            _play(receiver, turn.sender)
        return prompt

    def handoff(self, sender: Acting, handoff: Handoff | None) -> Handoff | None:
        if sender not in self._followed:
            return handoff
        return Handoff(sender.turn.sender, REASON, sender.turn.note.task)


def _play(first: Acting, other: str) -> None:
    session, ledger = first.session, first.session.ledger
    pair = first.turn.agent, other
    parent = session.recorder.workflow.context if session.recorder.workflow else None
    known = len(ledger.violations)
    acting, arrival = first, Arrival()
    arrival.exists = True
    try:
        # An observed rule is recorded only once, so the total is the bound that always comes.
        while len(ledger.violations) == known and ledger.total <= ledger.max_total_hops:
            receiver = pair[acting.turn.agent == pair[0]]
            acting.hand_off(Handoff(receiver, REASON), pair)
            if acting is not first:
                acting.end()
            acting = start(session, receiver, acting.turn.onward(), arrival, parent)
    finally:
        first.offer = None
        if acting is not first:
            acting.end(ledger.tripped)
