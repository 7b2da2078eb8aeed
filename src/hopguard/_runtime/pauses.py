"""What a guard remembers of a run that waits for a human: its counts, path and constraints."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Hashable, Iterable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from hopguard.core.constraints import Rule
from hopguard.core.errors import EnvelopeRejected
from hopguard.core.handoffs import fingerprint
from hopguard.core.ledger import Ledger
from hopguard.core.options import NO_RULES
from hopguard.core.paths import Repeats
from hopguard.core.turns import AgentTurn, CallPosition
from hopguard.core.wire import tallies
from hopguard.core.wire.envelope import ContinuedLedger
from hopguard.core.wire.parts import Data
from hopguard.telemetry._failures import logger

T = TypeVar("T")

MAX_PAUSES = 10_000  # for each guard; beyond that, the oldest run resumes with fresh counts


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
    rules: tuple[Rule, ...]
    # The app's edits of the user's words, by a hash of each original.
    edits: dict[bytes | None, str]
    withheld_from: frozenset[str]
    tallies: Data
    note: Any  # whatever the adapter wants kept, as JSON data

    def save(self) -> Data:
        return {
            **self._asdict(),
            "rules": [rule.record for rule in self.rules],
            "edits": {key.hex(): text for key, text in self.edits.items() if key},
            "withheld_from": sorted(self.withheld_from),
        }

    @classmethod
    def load(cls, data: Data) -> Pause:
        return cls(
            [PausedAgent(tuple(path), *rest) for path, *rest in data["agents"]],
            data["total"],
            tuple(map(Rule, data["rules"])),
            {bytes.fromhex(key): text for key, text in data["edits"].items()},
            frozenset(data["withheld_from"]),
            data["tallies"],
            data["note"],
        )


class Shelf(Protocol):
    """A store that other processes share. It raises ``ConnectionError`` while it is down."""

    def put(self, names: Iterable[str], data: Data) -> None: ...

    def get(self, name: str) -> Data | None: ...


class PauseStore:
    """A guard's paused runs. Keys include the user's text, in case two users' keys collide."""

    shelf: Shelf | None = None

    def __init__(self) -> None:
        # A run may be resumed with any of four texts, so each has a store. In order of precedence:
        # the run's own words, those of the request that it joined, the request's as redacted or
        # edited (an app may store those), and whatever the framework's state has in their place.
        self._by_words: list[Recent[Pause]] = [new_store() for _ in range(4)]

    def keep(
        self,
        ledger: Ledger,
        key: Hashable,
        text: str,
        agents: list[PausedAgent],
        repeats: Repeats,
        *,
        stored_text: str | None = None,
        note: Any = None,
    ) -> None:
        pause = Pause(
            agents,
            ledger.total,
            ledger.constraints.rules,
            ledger.words.edits(),
            frozenset(ledger.words.withheld_from),
            tallies.save(ledger, repeats),
            note,
        )
        stored = text if stored_text is None else stored_text
        texts = text, ledger.words.request.original, ledger.text, stored
        for pauses, words in zip(self._by_words, texts, strict=True):
            pauses.put((key, fingerprint(words)), pause)
        if self.shelf is not None:
            try:
                self.shelf.put({_name(ledger, key, words) for words in texts}, pause.save())
            except ConnectionError as error:
                logger.error("A pause is kept only in this process: %s", error)

    def take(self, ledger: Ledger, key: Hashable, text: str, repeats: Repeats) -> Pause | None:
        """Load a pause into ``ledger`` and return it, or return ``None`` if there is none.

        The pause stays in the store, since a resume may be tried again.
        """
        if (pause := self._find(ledger, key, text)) is None:
            if not isinstance(ledger, ContinuedLedger):  # its envelope already holds the tallies
                tallies.load(ledger, repeats, None, paused=True)
            return None
        ledger.tighten(pause.rules)
        ledger.words.apply_edits(pause.edits)
        ledger.words.withheld_from.update(pause.withheld_from)
        ledger.catch_up(total=pause.total)
        tallies.load(ledger, repeats, pause.tallies, paused=True)
        return pause

    def _find(self, ledger: Ledger, key: Hashable, text: str) -> Pause | None:
        """Find a pause. The shelf's copy wins: another process may have taken the run further."""
        found = (pauses.get((key, fingerprint(text))) for pauses in self._by_words)
        ours = next(filter(None, found), None)
        try:
            data = self.shelf and self.shelf.get(_name(ledger, key, text))
        except (ConnectionError, EnvelopeRejected) as error:
            if ours is None and ledger.policy.mode == "enforce":
                raise
            logger.error("A pause could not be read from the store: %s", error)
            return ours
        return Pause.load(data) if data else ours


def _name(ledger: Ledger, key: Hashable, text: str) -> str:
    return hashlib.sha256(ascii((ledger.policy.name, key, text)).encode()).hexdigest()
