"""Finds traces in which the app's own code runs agent after agent, each in a request of its own."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from hopguard.telemetry._chains.chain import Chain

MANY = 3  # two may well be one run that paused and resumed


@dataclass(frozen=True)
class Unjoined:
    traces: int  # those with many one-agent requests
    most_in_one_trace: int
    agents: dict[str, int]  # the number of those requests, for each agent


class UnjoinedTally:
    """Needs the chains of a trace one after another, so that it holds one trace at a time."""

    def __init__(self) -> None:
        self._trace_id = ""
        self._in_trace: Counter[str] = Counter()
        self._agents: Counter[str] = Counter()
        self._traces = self._most = 0

    def add(self, chain: Chain) -> None:
        if chain.trace_id != self._trace_id:
            self._end_trace()
            self._trace_id = chain.trace_id
        request = chain.request
        # A separate request is inside another already, and gets other advice.
        if not request or request.separate or request.hops or chain.steps("handoff"):
            return
        if agent := chain.first_agent:
            self._in_trace[agent] += 1

    def _end_trace(self) -> None:
        if (requests := self._in_trace.total()) >= MANY:
            self._traces += 1
            self._most = max(self._most, requests)
            self._agents.update(self._in_trace)
        self._in_trace.clear()

    def result(self) -> Unjoined:
        self._end_trace()
        agents = sorted(self._agents.items(), key=lambda pair: (-pair[1], pair[0]))
        return Unjoined(self._traces, self._most, dict(agents))
