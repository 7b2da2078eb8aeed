"""What enforcing would stop, from the violations that were only observed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from hopguard.telemetry._chains.chain import TOOL_RULES, Chain


@dataclass(frozen=True)
class RuleStops:
    rule: str
    requests: int
    finished: int  # those of them that went on to finish, and so may have been healthy


@dataclass(frozen=True)
class WouldStop:
    observed: int  # requests in observe mode, or with a violation that was only observed
    requests: int  # those that enforcing would stop, each once however many rules it broke
    rules: list[RuleStops]
    blocked_calls: int  # these end no request


class StopTally:
    def __init__(self) -> None:
        self._observed = self._stopped = self._blocked = 0
        self._requests: Counter[str] = Counter()
        self._finished: Counter[str] = Counter()

    def add(self, chain: Chain) -> None:
        broken = [step.violation for step in chain.violations if step.outcome == "observed"]
        stops = set(broken).difference(TOOL_RULES)
        self._observed += bool(broken or (chain.request and chain.request.observed))
        self._stopped += bool(stops)
        self._blocked += sum(rule in TOOL_RULES for rule in broken)
        self._requests.update(stops)
        if chain.outcome == "finished":
            self._finished.update(stops)

    def result(self) -> WouldStop:
        rules = [RuleStops(rule, n, self._finished[rule]) for rule, n in self._requests.items()]
        rules.sort(key=lambda one: (-one.requests, one.rule))
        return WouldStop(self._observed, self._stopped, rules, self._blocked)
