"""Keeps spans and chains in a temporary file, so that only one trace at a time is in memory.

A trace's spans may be anywhere in the sources, so none is complete until all of them are read.
"""

from __future__ import annotations

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import groupby
from operator import attrgetter, itemgetter

from hopguard.telemetry._chains.chain import Chain, Span, Step
from hopguard.telemetry._chains.forest import assemble

_values_of = attrgetter(*(field.name for field in fields(Step)))
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE spans (trace, span);
CREATE TABLE chains (guard, start, trace, number, shape, broke_a_rule, listing);
"""


class Archive:
    def __init__(self) -> None:
        self.spans = 0
        self._db = sqlite3.connect("")  # with no name, SQLite deletes the file when it is closed
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    def add(self, spans: Iterable[Span]) -> None:
        rows = ((ascii(span.trace_id), _pack(span)) for span in spans)
        self.spans += self._db.executemany("INSERT INTO spans VALUES (?, ?)", rows).rowcount

    def traces(self) -> Iterator[list[Chain]]:
        """Yields the chains of each trace. Call it after the last `add`."""
        return map(assemble, self.spans_by_trace())

    def spans_by_trace(self) -> Iterator[list[Span]]:
        self._db.execute("CREATE INDEX IF NOT EXISTS by_trace ON spans (trace)")
        rows = self._db.execute("SELECT trace, span FROM spans ORDER BY trace, rowid")
        for _, trace in groupby(rows, itemgetter(0)):
            yield [_unpack(span) for _, span in trace]

    def remember(self, chain: Chain, number: int, listing: str) -> None:
        """Index a chain. `number` is its position among the chains of its trace."""
        violations = tuple(chain.violations)
        shape = hash((chain.path, chain.outcome, violations))
        place = ascii(chain.guard), f"{chain.start:032}", ascii(chain.trace_id), number
        self._db.execute(
            "INSERT INTO chains VALUES (?, ?, ?, ?, ?, ?, ?)",
            (*place, shape, bool(violations), listing),
        )

    def listings(self, guard: str) -> Iterator[str]:
        """Yields the `listing` of each of a guard's chains, the oldest first."""
        query = "SELECT listing FROM chains WHERE guard = ? ORDER BY start, rowid"
        return (listing for (listing,) in self._db.execute(query, [ascii(guard)]))

    def count_shapes(self, guard: str) -> int:
        query = "SELECT count(DISTINCT shape) FROM chains WHERE guard = ?"
        return int(self._db.execute(query, [ascii(guard)]).fetchone()[0])

    def shapes(self, guard: str) -> Iterator[tuple[int, Chain]]:
        """Yields the count and the latest of each group of like chains.

        Groups with violations come first, and then the commonest.
        """
        # Beside max(), SQLite takes the other columns from the row that has that value.
        query = """
            SELECT count(*) AS alike, max(start) AS latest, trace, number FROM chains
            WHERE guard = ? GROUP BY shape ORDER BY broke_a_rule DESC, alike DESC, latest
        """
        for alike, _, trace, number in self._db.execute(query, [ascii(guard)]):
            rows = self._db.execute(
                "SELECT span FROM spans WHERE trace = ? ORDER BY rowid", [trace]
            )
            yield alike, assemble(_unpack(span) for (span,) in rows)[number]


def _pack(span: Span) -> bytes:
    # As tuples, since pickle is several times slower on a dataclass with slots.
    step = span.step and _values_of(span.step)
    return pickle.dumps((step, (span.trace_id, span.span_id, span.parent_id, span.start, span.end)))


def _unpack(packed: bytes) -> Span:
    step, (trace_id, span_id, parent_id, start, end) = pickle.loads(packed)
    return Span(trace_id, span_id, parent_id, start, end, step and Step(*step))
