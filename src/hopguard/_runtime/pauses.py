"""What a guard remembers of a run that waits for a human: its counts, path and constraints."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from hopguard.core.constraints import ConstraintSet
from hopguard.core.handoffs import fingerprint
from hopguard.core.ledger import Ledger
from hopguard.core.options import NO_RULES
from hopguard.core.paths import Repeats
from hopguard.core.turns import AgentTurn, CallPosition
from hopguard.core.wire import tallies
from hopguard.core.wire.envelope import ContinuedLedger
from hopguard.core.wire.parts import Data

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
    edits: dict[bytes | None, str]  # the app's, by a hash of each original
    withheld_from: frozenset[str]
    tallies: Data


class PauseStore:
    """With the text in each key, two users whose keys collide still share nothing."""

    def __init__(self) -> None:
        # A run that joined a request may be resumed with its own words, or with the request's.
        self._by_run: Recent[Pause] = new_store()
        self._by_request: Recent[Pause] = new_store()
        self._by_shown: Recent[Pause] = new_store()  # as redacted or edited, which an app may store

    def keep(
        self, ledger: Ledger, key: Hashable, text: str, agents: list[PausedAgent], repeats: Repeats
    ) -> None:
        pause = Pause(
            agents,
            ledger.total,
            ledger.constraints,
            ledger.words.edits(),
            frozenset(ledger.words.withheld_from),
            tallies.save(ledger, repeats),
        )
        self._by_run.put((key, fingerprint(text)), pause)
        self._by_request.put((key, fingerprint(ledger.words.request.original)), pause)
        self._by_shown.put((key, fingerprint(ledger.text)), pause)

    def take(self, ledger: Ledger, key: Hashable, text: str, repeats: Repeats) -> list[PausedAgent]:
        """The pause is left in place: a resume that fails may be tried again."""
        wanted = key, fingerprint(text)
        pause = (
            self._by_run.get(wanted) or self._by_request.get(wanted) or self._by_shown.get(wanted)
        )
        if pause is None:
            if not isinstance(ledger, ContinuedLedger):  # whose envelope has brought all there is
                tallies.load(ledger, repeats, None, paused=True)
            return []
        ledger.tighten(pause.constraints.rules)
        ledger.words.apply_edits(pause.edits)
        ledger.words.withheld_from.update(pause.withheld_from)
        ledger.catch_up(total=pause.total)
        tallies.load(ledger, repeats, pause.tallies, paused=True)
        return list(pause.agents)
