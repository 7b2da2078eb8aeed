"""Sorts spans into chains."""

from __future__ import annotations

import itertools
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from hopguard.telemetry._chains.chain import Chain, Span, SpanKey, Step


def assemble(spans: Iterable[Span]) -> list[Chain]:
    """Sorts spans, in any order and with any repeats, into chains, the oldest first."""
    by_key = {span.key: span for span in spans}
    forest = Forest(by_key.values(), by_key)
    forest.adopt_strays()
    chains = [forest.chain(request) for request in forest.requests] + forest.stray_chains()
    return sorted(chains, key=lambda chain: chain.start)


class Forest:
    """Hangs each step from the nearest span above it that came from the same guard."""

    def __init__(self, spans: Iterable[Span], known: Mapping[SpanKey, Span]) -> None:
        self.requests: list[Span] = []
        self._known = known
        self._nearest: dict[tuple[SpanKey, str], Span | None] = {}
        self._children: dict[SpanKey, list[Span]] = defaultdict(list)
        self._strays: dict[tuple[str, str], list[Span]] = defaultdict(list)
        for span in sorted(spans, key=lambda span: span.start):
            if span.step is None:
                continue
            if span.step.kind == "request":
                self.requests.append(span)
            elif parent := self._parent(span, span.step.guard):
                self._children[parent.key].append(span)
            else:
                self._strays[span.trace_id, span.step.guard].append(span)

    def chain(self, request: Span) -> Chain:
        assert request.step
        outline = self._outline(self._children[request.key])
        return Chain(request.step.name, *request.key, request.start, request.step, outline)

    def adopt_strays(self) -> None:
        """Finds a home for steps whose parent went to another provider, or was filtered out."""
        homes: dict[tuple[str, str, str], list[Span]] = defaultdict(list)
        for _, span in self.walk(self.requests):
            if span.step and span.step.kind in ("request", "agent"):
                homes[span.trace_id, span.step.guard, span.step.agent].append(span)
        for (trace_id, guard), strays in list(self._strays.items()):
            del self._strays[trace_id, guard]
            for span in strays:
                assert span.step
                agent = span.step.agent if span.step.kind != "agent" else ""
                around = itertools.chain(
                    reversed(homes[trace_id, guard, agent]), reversed(homes[trace_id, guard, ""])
                )
                home = next((s for s in around if s.start <= span.start <= s.end), None)
                if home is None or span.step.violation == "no_request":
                    self._strays[trace_id, guard].append(span)
                    continue
                insort(self._children[home.key], span, key=lambda child: child.start)
                if span.step.kind == "agent":
                    homes[trace_id, guard, span.step.agent].append(span)

    def stray_chains(self) -> list[Chain]:
        return [
            Chain(guard, trace_id, "", tops[0].start, None, self._outline(tops))
            for (trace_id, guard), tops in self._strays.items()
        ]

    def walk(self, tops: list[Span]) -> Iterator[tuple[int, Span]]:
        """Yields these spans and all below them, each after its parent, with its level."""
        stack = [(0, span) for span in reversed(tops)]
        while stack:
            level, span = stack.pop()
            yield level, span
            stack += [(level + 1, child) for child in reversed(self._children.get(span.key, []))]

    def _outline(self, tops: list[Span]) -> tuple[tuple[int, Step], ...]:
        return tuple((level, span.step) for level, span in self.walk(tops) if span.step)

    def _parent(self, span: Span, guard: str) -> Span | None:
        key = span.trace_id, span.parent_id
        passed = []
        while (key, guard) not in self._nearest:
            above = self._known.get(key)
            if above is None or (above.step and guard in ("", above.step.guard)):
                self._nearest[key, guard] = above
                break
            self._nearest[key, guard] = None  # stops the loop if a bad file's parents form a cycle
            passed.append(key)
            key = above.trace_id, above.parent_id
        found = self._nearest[key, guard]
        self._nearest.update({(key, guard): found for key in passed})
        return found
