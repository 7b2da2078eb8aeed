"""What enforcing would stop, from the violations that were only observed."""

from __future__ import annotations

from collections import defaultdict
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


def would_stop(chains: list[Chain]) -> WouldStop:
    observed = stopped = blocked = 0
    endings = defaultdict(list)
    for chain in chains:
        broken = [step.violation for step in chain.violations if step.outcome == "observed"]
        stops = set(broken).difference(TOOL_RULES)
        observed += bool(broken or (chain.request and chain.request.observed))
        stopped += bool(stops)
        blocked += sum(rule in TOOL_RULES for rule in broken)
        for rule in stops:
            endings[rule].append(chain.outcome)
    rules = [RuleStops(rule, len(ends), ends.count("finished")) for rule, ends in endings.items()]
    rules.sort(key=lambda one: (-one.requests, one.rule))
    return WouldStop(observed, stopped, rules, blocked)
