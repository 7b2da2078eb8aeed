"""What a guard remembers of a run that waits for a human: counts and names, none of its text."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from hopguard._runtime.request import OpenRequest
from hopguard.core.constraints import ConstraintSet
from hopguard.core.handoffs import fingerprint
from hopguard.core.ledger import Ledger
from hopguard.core.policy import NO_RULES
from hopguard.core.turns import AgentTurn, CallPosition

if TYPE_CHECKING:
    from hopguard.adapters._kit.agent import AgentRun

MAX_PAUSES = 10_000  # for each guard; past it, the oldest resumes with a new count
_lock = threading.Lock()


class PausedAgent(NamedTuple):
    path: tuple[str, ...]
    depth: int
    sender: str | None
    first: bool
    received: int | None

    def turn(self, ledger: Ledger, position: CallPosition) -> AgentTurn:
        node = ledger.retrace(self.path, self.depth)
        turn = AgentTurn(node, position, ledger.constraints, position.branch.repeats, NO_RULES)
        turn.sender, turn.first = self.sender, self.first
        return turn


class _Pause(NamedTuple):
    agents: list[PausedAgent]
    total: int
    constraints: ConstraintSet


def keep(request: OpenRequest, key: Hashable, text: str, running: Iterable[AgentRun]) -> None:
    turns = ((agent._turn, agent._received) for agent in running)
    agents = [PausedAgent(t.node.names(), t.node.depth, t.sender, t.first, n) for t, n in turns]
    pauses, ledger = request.config.pauses, request.ledger
    with _lock:
        # With the text in the key, two users whose keys collide still share nothing.
        # A run that joined a request may be resumed with its own words, or with the request's.
        for words in {text, ledger.text}:
            pauses[key, fingerprint(words)] = _Pause(agents, ledger.total, ledger.constraints)
        while len(pauses) > MAX_PAUSES:
            del pauses[next(iter(pauses))]


def take(request: OpenRequest, key: Hashable, text: str) -> list[PausedAgent]:
    """The pause is left in place: a resume that fails may be tried again."""
    pause: _Pause | None = request.config.pauses.get((key, fingerprint(text)))
    if pause is None:
        return []
    ledger = request.ledger
    with ledger.lock:
        ledger.tighten(pause.constraints.rules)
        ledger.total = max(ledger.total, pause.total)
    return list(pause.agents)
