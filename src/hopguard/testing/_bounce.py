"""The fault in which an agent hands every request back to its sender."""

from __future__ import annotations

from typing import Any

from hopguard._runtime.agent import ActiveAgent, start_agent
from hopguard._runtime.request import OpenRequest
from hopguard.core.records import Handoff
from hopguard.core.turns import AgentStart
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
        self._called: set[OpenRequest] = set()  # where guard.run is about to start the agent
        self._followed: set[ActiveAgent] = set()
        self._played: set[OpenRequest] = set()

    def looping(self, request: OpenRequest, agent: str) -> None:
        if agent == self._by:
            self._called.add(request)

    def prompt(self, receiver: ActiveAgent, prompt: Any) -> Any:
        request, turn = receiver.request, receiver.turn
        if turn.agent != self._by:
            return prompt
        followed = request in self._called
        self._called.discard(request)
        if turn.sender is None or turn.message.violation is not None:  # an entry, or the fallback
            return prompt
        self.injected = True
        if followed:
            self._followed.add(receiver)
        elif request not in self._played:
            self._played.add(request)
            _play(receiver, turn.sender)
        return prompt

    def handoff(self, sender: ActiveAgent, handoff: Handoff | None) -> Handoff | None:
        if sender not in self._followed:
            return handoff
        return Handoff(sender.turn.sender, REASON, sender.turn.message.task)


def _play(first: ActiveAgent, other: str) -> None:
    request, ledger = first.request, first.request.ledger
    pair = first.turn.agent, other
    parent = request.recorder.workflow.context if request.recorder.workflow else None
    known = len(ledger.violations)
    active, start = first, AgentStart()
    start.exists = True
    try:
        # An observed rule is recorded only once, so the total is the bound that always comes.
        while len(ledger.violations) == known and not ledger.limits.exceeded(0, ledger.total):
            receiver = pair[active.turn.agent == pair[0]]
            active.hand_off(Handoff(receiver, REASON), pair)
            if active is not first:
                active.end()
            active = start_agent(request, receiver, active.turn.onward(), start, parent)
    finally:
        first.pending = None
        if active is not first:
            active.end(ledger.tripped)
