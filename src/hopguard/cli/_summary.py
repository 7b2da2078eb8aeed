"""The figures in `hopguard report`, as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TypeVar

from hopguard.cli._additions import Additions, AdditionTally
from hopguard.cli._costs import Cost, CostTally, RequestCost
from hopguard.cli._observed import StopTally, WouldStop
from hopguard.cli._tool_use import ToolUse, ToolUseTally
from hopguard.cli._unjoined import Unjoined, UnjoinedTally
from hopguard.core.corrections import ANSWERABLE
from hopguard.telemetry._chains.chain import GUARD_ERRORS, TOOL_RULES, Chain, Step

K = TypeVar("K")
_ViolationKey = tuple[str, str, str, str, tuple[str, ...], str]


@dataclass(frozen=True)
class Edge:
    sender: str
    receiver: str
    count: int


@dataclass(frozen=True)
class RefusedEdge:
    sender: str
    receiver: str
    rule: str
    observed: bool  # the hop was made all the same, so it is among the edges too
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
    """The smallest limits that would have stopped no healthy request.

    A limit is None if no healthy request made a hop. It is never 0, which would refuse every
    handoff because a sample happened to have none.
    """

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
    would_add: list[Additions] | None  # None if no observed request recorded this
    would_add_unknown: int  # observed requests that didn't record it
    would_stop: WouldStop
    costs: list[Cost]
    separate: dict[str, int]  # runs that didn't join the request around them, by first agent
    handoffs_only: int  # requests traced under spans="handoffs"
    first_agents: dict[str, int]
    refused_edges: list[RefusedEdge]
    tools: list[ToolUse]
    unjoined: Unjoined
    costliest: list[RequestCost]

    def figures(self) -> dict[str, object]:
        """For JSON, which lists what every request used, and so needs no `costliest`."""
        return {name: value for name, value in asdict(self).items() if name != "costliest"}


def is_healthy(chain: Chain) -> bool:
    """Whether a hop limit ought to let this request through.

    A blocked tool or a corrected slip doesn't end a request. Nor does passing an observed limit
    make one unhealthy, unless it went round in circles: the limit is the guess that the report is
    there to correct.
    """
    if chain.outcome not in ("finished", "paused") or _last_agent_failed(chain):
        return False
    return all(_is_harmless(step, chain) for step in chain.violations)


def _last_agent_failed(chain: Chain) -> bool:
    """Whether the last agent raised. If the app caught the error, the request looks finished."""
    if chain.request and chain.request.handoffs_only:
        return False  # the last agent that has a span may not be the last that ran
    agents = [step for level, step in chain.outline if level == 0 and step.kind == "agent"]
    return bool(agents) and agents[-1].failed and agents[-1].error not in GUARD_ERRORS


def _is_harmless(step: Step, chain: Chain) -> bool:
    if step.outcome == "corrected":
        return step.violation not in ANSWERABLE  # a loop that had to be cut short is no slip
    if step.violation in ("hop_limit", "budget"):
        return step.observed and not repeats(chain)
    return step.violation in TOOL_RULES


def repeats(chain: Chain) -> bool:
    """Whether control passed twice along one edge of one branch.

    The ping-pong label alone isn't enough: past an observed limit, a single hand-back gets it too.
    """
    seen = set()
    for step in chain.steps("handoff"):
        if step.ping_pong and (step.agent, step.name) in seen:
            return True
        seen.add((step.agent, step.name))
    return False


class SummaryTally:
    """Sums up one guard's chains, given trace by trace, and keeps none of them."""

    def __init__(self, guard: str) -> None:
        self._guard = guard
        self._outcomes: Counter[str] = Counter()
        self._depths: Counter[tuple[int, bool]] = Counter()
        self._edges: Counter[tuple[str, str]] = Counter()
        self._violations: Counter[_ViolationKey] = Counter()
        self._latest: dict[_ViolationKey, tuple[int, str]] = {}
        self._separate: Counter[str] = Counter()
        self._handoffs_only = 0
        self._advice = _AdviceTally()
        self._additions = AdditionTally()
        self._stops = StopTally()
        self._costs = CostTally()
        self._first_agents: Counter[str] = Counter()
        self._refused: Counter[tuple[str, str, str, bool]] = Counter()
        self._tools = ToolUseTally()
        self._unjoined = UnjoinedTally()

    def add(self, chain: Chain) -> None:
        self._outcomes[chain.outcome] += 1
        if request := chain.request:
            self._depths[request.depth, is_healthy(chain)] += 1
            self._handoffs_only += request.handoffs_only
            if request.separate and chain.first_agent:
                self._separate[chain.first_agent] += 1
        if first := chain.first_agent:
            self._first_agents[first] += 1
        taken = (step for step in chain.steps("handoff") if not step.refused and not step.failed)
        self._edges.update((step.agent, step.name) for step in taken)
        for step in chain.violations:
            mode = "observe" if step.observed else "enforce"
            target = step.name if step.kind in ("handoff", "tool") else ""
            key = step.violation, mode, step.agent, target, step.constraints, step.outcome
            self._violations[key] += 1
            seen = chain.start, chain.trace_id
            self._latest[key] = max(seen, self._latest.get(key, seen))
            if step.kind == "handoff":
                self._refused[step.agent, step.name, step.violation, not step.refused] += 1
        parts = self._advice, self._additions, self._stops, self._costs, self._tools, self._unjoined
        for part in parts:
            part.add(chain)

    def result(self) -> Summary:
        depths = self._depths
        return Summary(
            guard=self._guard,
            requests=depths.total(),
            healthy=sum(count for (_, healthy), count in depths.items() if healthy),
            outcomes=dict(_commonest(self._outcomes)),
            edges=[Edge(*edge, count) for edge, count in _commonest(self._edges)],
            violations=[
                ViolationCount(*key, count, self._latest[key][1])
                for key, count in _commonest(self._violations)
            ],
            spread=[
                Spread(depth, depths[depth, True], depths[depth, False])
                for depth in sorted({depth for depth, _ in depths})
            ],
            advice=self._advice.result(),
            would_add=self._additions.result(),
            would_add_unknown=self._additions.unknown,
            would_stop=self._stops.result(),
            costs=self._costs.result(),
            separate=dict(_commonest(self._separate)),
            handoffs_only=self._handoffs_only,
            first_agents=dict(_commonest(self._first_agents)),
            refused_edges=[RefusedEdge(*edge, count) for edge, count in _commonest(self._refused)],
            tools=self._tools.result(),
            unjoined=self._unjoined.result(),
            costliest=self._costs.costliest,
        )


def _commonest(counts: Counter[K]) -> list[tuple[K, int]]:
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))


class _AdviceTally:
    def __init__(self) -> None:
        self._depths: set[int] = set()
        self._totals: set[int] = set()
        self._straight: set[int] = set()
        self._cut_short = self._finished_loops = 0

    def add(self, chain: Chain) -> None:
        loops = repeats(chain)
        if chain.request and is_healthy(chain):
            self._depths.add(chain.request.depth)
            self._totals.add(chain.request.hops)
            if not loops:
                self._straight.add(chain.request.depth)
        # With corrections, one request may run into the limit several times.
        if step := next((s for s in chain.violations if s.violation == "hop_limit"), None):
            stopped = step.refused or chain.outcome in ("stopped", "last_answer")
            self._cut_short += stopped and not (step.ping_pong or loops)
            self._finished_loops += step.observed and loops and chain.outcome == "finished"

    def result(self) -> Advice:
        return Advice(
            max_hops=max(self._depths, default=0) or None,
            max_total_hops=max(self._totals, default=0) or None,
            max_hops_without_repeats=max(self._straight, default=0) or None,
            cut_short=self._cut_short,
            finished_loops=self._finished_loops,
        )
