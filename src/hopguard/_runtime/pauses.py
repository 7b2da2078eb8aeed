"""What a guard remembers of a run that waits for a human: counts and names, none of its text."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from hopguard.core.constraints import ConstraintSet
from hopguard.core.handoffs import fingerprint
from hopguard.core.ledger import Ledger
from hopguard.core.policy import NO_RULES
from hopguard.core.turns import AgentTurn, CallPosition

T = TypeVar("T")

MAX_PAUSES = 10_000  # for each guard; past it, the oldest resumes with a new count


class Recent(Generic[T]):
    """A mapping that keeps only the ``size`` values that were last put."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, T] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: T | None) -> None:
        """``None`` removes the key."""
        with self._lock:
            self._values.pop(key, None)  # a renewed key goes to the back of the queue
            if value is not None:
                self._values[key] = value
            if len(self._values) > self._size:
                del self._values[next(iter(self._values))]


def new_store() -> Recent[T]:
    return Recent(MAX_PAUSES)


class PausedAgent(NamedTuple):
    path: tuple[str, ...]
    depth: int
    sender: str | None
    first: bool
    received: int | None

    @classmethod
    def of(cls, turn: AgentTurn, received: int | None) -> PausedAgent:
        return cls(turn.node.names(), turn.node.depth, turn.sender, turn.first, received)

    def turn(self, ledger: Ledger, position: CallPosition) -> AgentTurn:
        node = ledger.retrace(self.path, self.depth)
        turn = AgentTurn(node, position, ledger.constraints, position.branch.repeats, NO_RULES)
        turn.sender, turn.first = self.sender, self.first
        return turn


class Pause(NamedTuple):
    agents: list[PausedAgent]
    total: int
    constraints: ConstraintSet


def keep(
    pauses: Recent[Pause], ledger: Ledger, key: Hashable, text: str, agents: list[PausedAgent]
) -> None:
    # With the text in the key, two users whose keys collide still share nothing.
    # A run that joined a request may be resumed with its own words, or with the request's.
    for words in {text, ledger.text}:
        pauses.put((key, fingerprint(words)), Pause(agents, ledger.total, ledger.constraints))


def take(pauses: Recent[Pause], ledger: Ledger, key: Hashable, text: str) -> list[PausedAgent]:
    """The pause is left in place: a resume that fails may be tried again."""
    pause = pauses.get((key, fingerprint(text)))
    if pause is None:
        return []
    ledger.tighten(pause.constraints.rules)
    ledger.catch_up(total=pause.total)
    return list(pause.agents)
