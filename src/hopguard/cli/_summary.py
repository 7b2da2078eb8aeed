"""The figures in `hopguard report`, as plain data."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from hopguard.cli._additions import Additions, additions
from hopguard.cli._costs import Cost, costs
from hopguard.cli._observed import WouldStop, would_stop
from hopguard.telemetry._chains.chain import TOOL_RULES, Chain, Step


@dataclass(frozen=True)
class Edge:
    sender: str
    receiver: str
    count: int


@dataclass(frozen=True)
class ViolationCount:
    rule: str
    mode: str
    agent: str
    target: str  # the receiver or the tool
    constraints: tuple[str, ...]
    outcome: str
    count: int
    trace_id: str  # the latest


@dataclass(frozen=True)
class Spread:
    depth: int
    healthy: int
    other: int


@dataclass(frozen=True)
class Advice:
    """The smallest limits that would have stopped no healthy request; None if there was none."""

    max_hops: int | None
    max_total_hops: int | None
    max_hops_without_repeats: int | None  # leaving out the requests labelled ping-pong
    cut_short: int  # stopped by a limit with no sign of ping-pong, so they may have needed more
    finished_loops: int  # observed past a limit and labelled ping-pong, yet they finished


@dataclass(frozen=True)
class Summary:
    guard: str
    requests: int
    healthy: int
    outcomes: dict[str, int]
    edges: list[Edge]
    violations: list[ViolationCount]
    spread: list[Spread]
    advice: Advice
    would_add: list[Additions]
    would_stop: WouldStop
    costs: list[Cost]
    separate: dict[str, int]  # runs that didn't join the request around them, by first agent


def by_guard(chains: list[Chain]) -> dict[str, list[Chain]]:
    groups = defaultdict(list)
    for chain in chains:
        groups[chain.guard].append(chain)
    return dict(sorted(groups.items()))


def is_healthy(chain: Chain) -> bool:
    """Whether a hop limit ought to let this request through.

    A blocked tool or a corrected slip doesn't end a request. Nor does passing an observed limit
    make one unhealthy, unless it went round in circles: the limit is the guess that the report is
    there to correct.
    """
    return chain.outcome == "finished" and all(_is_harmless(s, chain) for s in chain.violations)


def _is_harmless(step: Step, chain: Chain) -> bool:
    if step.outcome == "corrected":
        return step.violation not in ("hop_limit", "ping_pong")
    if step.violation in ("hop_limit", "budget"):
        return step.observed and not repeats(chain)
    return step.violation in TOOL_RULES


def repeats(chain: Chain) -> bool:
    """Whether control passed twice along one edge of one branch.

    The label alone won't do: past an observed limit, it is on a single hand-back too.
    """
    seen = set()
    for step in chain.steps("handoff"):
        if step.ping_pong and (step.agent, step.name) in seen:
            return True
        seen.add((step.agent, step.name))
    return False


def summarise(guard: str, chains: list[Chain]) -> Summary:
    depths = Counter((c.request.depth, is_healthy(c)) for c in chains if c.request)
    return Summary(
        guard=guard,
        requests=sum(depths.values()),
        healthy=sum(count for (_, healthy), count in depths.items() if healthy),
        outcomes=dict(Counter[str](chain.outcome for chain in chains).most_common()),
        edges=_edges(chains),
        violations=_violations(chains),
        spread=[
            Spread(depth, depths[depth, True], depths[depth, False])
            for depth in sorted({depth for depth, _ in depths})
        ],
        advice=_advice(chains),
        would_add=additions(chains),
        would_stop=would_stop(chains),
        costs=costs(chains),
        separate=_separate(chains),
    )


def _separate(chains: list[Chain]) -> dict[str, int]:
    apart = (chain.steps("agent") for chain in chains if chain.request and chain.request.separate)
    return dict(Counter(agents[0].name for agents in apart if agents).most_common())


def _edges(chains: list[Chain]) -> list[Edge]:
    taken = Counter(
        (step.agent, step.name)
        for chain in chains
        for step in chain.steps("handoff")
        if not step.refused and not step.failed
    )
    edges = [Edge(sender, receiver, count) for (sender, receiver), count in taken.items()]
    return sorted(edges, key=lambda edge: (-edge.count, edge.sender, edge.receiver))


def _violations(chains: list[Chain]) -> list[ViolationCount]:
    traces = defaultdict(list)
    for chain in chains:
        for step in chain.violations:
            mode = "observe" if step.observed else "enforce"
            target = step.name if step.kind in ("handoff", "tool") else ""
            key = step.violation, mode, step.agent, target, step.constraints, step.outcome
            traces[key].append(chain.trace_id)
    counts = [ViolationCount(*key, len(ids), ids[-1]) for key, ids in sorted(traces.items())]
    return sorted(counts, key=lambda violation: -violation.count)


def _advice(chains: list[Chain]) -> Advice:
    healthy = [c.request for c in chains if c.request and is_healthy(c)]
    straight = [c.request for c in chains if c.request and is_healthy(c) and not repeats(c)]
    # With corrections, one request may run into the limit several times.
    firsts = (
        (c, next((s for s in c.violations if s.violation == "hop_limit"), None)) for c in chains
    )
    limited = [(chain, step) for chain, step in firsts if step]
    return Advice(
        max_hops=max((request.depth for request in healthy), default=None),
        max_total_hops=max((request.hops for request in healthy), default=None),
        max_hops_without_repeats=max((request.depth for request in straight), default=None),
        cut_short=sum(
            (step.refused or chain.outcome in ("stopped", "last_answer"))
            and not (step.ping_pong or repeats(chain))
            for chain, step in limited
        ),
        finished_loops=sum(
            step.observed and repeats(chain) and chain.outcome == "finished"
            for chain, step in limited
        ),
    )
