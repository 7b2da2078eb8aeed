"""Sums up the replays of one guard's requests, as the plain data that `--json` prints."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from hopguard.cli._replay.gaps import Gap
from hopguard.cli._replay.player import Decision, Player
from hopguard.cli._replay.recording import Recording
from hopguard.cli._replay.unmatched import NamesSeen, Unmatched

_Seen = tuple[int, str]  # a request's start and its trace ID


@dataclass(frozen=True)
class Refusals:
    """The requests in which one rule refuses one step. Trace IDs are the latest first."""

    rule: str
    outcome: str
    agent: str
    target: str
    constraints: tuple[str, ...]
    already: bool
    message: str  # the guard's own, from one of these requests
    healthy: list[str]
    other: list[str]


@dataclass(frozen=True)
class Unjudged:
    rule: str
    reason: str
    trace_ids: list[str]


@dataclass(frozen=True)
class ReplayResult:
    guard: str
    requests: int
    healthy: int
    healthy_affected: int  # those that would be stopped, corrected or have a call blocked
    other_affected: int
    partly_judged: int
    refusals: list[Refusals]
    unjudged: list[Unjudged]
    unmatched: list[Unmatched]


class ReplayTally:
    def __init__(self, guard: str, player: Player) -> None:
        self.whole = 0  # requests whose own span is in the traces
        self._guard = guard
        self._player = player
        self._requests: Counter[tuple[bool, bool]] = Counter()  # by healthy, and affected
        self._partly_judged = 0
        self._refused: dict[Decision, dict[bool, list[_Seen]]] = {}
        self._messages: dict[Decision, tuple[bool, _Seen, str]] = {}
        self._gaps: dict[Gap, list[_Seen]] = defaultdict(list)
        self._names = NamesSeen()

    def add(self, recording: Recording) -> None:
        replayed, healthy = self._player.replay(recording), recording.healthy
        seen = recording.chain.start, recording.chain.trace_id
        self.whole += recording.chain.request is not None
        self._requests[healthy, replayed.changes_the_run] += 1
        self._partly_judged += bool(replayed.gaps)
        self._names.add(recording)
        messages = {one._replace(message=""): one.message for one in replayed.decisions}
        for key, message in messages.items():
            self._refused.setdefault(key, {True: [], False: []})[healthy].append(seen)
            example = healthy, seen, message
            self._messages[key] = max(example, self._messages.get(key, example))
        for gap in replayed.gaps:
            self._gaps[gap].append(seen)

    def result(self) -> ReplayResult:
        refusals = [
            Refusals(*key[:-1], self._messages[key][2], _ids(by[True]), _ids(by[False]))
            for key, by in sorted(self._refused.items())
        ]
        refusals.sort(key=lambda one: (one.already, -len(one.healthy), -len(one.other)))
        counts = self._requests
        return ReplayResult(
            guard=self._guard,
            requests=counts.total(),
            healthy=counts[True, True] + counts[True, False],
            healthy_affected=counts[True, True],
            other_affected=counts[False, True],
            partly_judged=self._partly_judged,
            refusals=refusals,
            unjudged=[Unjudged(*gap, _ids(seen)) for gap, seen in sorted(self._gaps.items())],
            unmatched=self._names.unmatched(self._player.policy),
        )


def _ids(requests: list[_Seen]) -> list[str]:
    return [trace_id for _, trace_id in sorted(requests, reverse=True)]
