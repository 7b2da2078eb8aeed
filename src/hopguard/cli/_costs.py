"""What the requests that ran into a limit cost, beside those that didn't."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from hopguard.cli._medians import median_high
from hopguard.telemetry._chains.chain import Chain, Consumption

COSTLIEST = 5


@dataclass(frozen=True)
class Cost:
    """The median and maximum per request. No sums: a service repeats its caller's counts."""

    limit: str | None  # the first one that these requests ran into
    requests: int
    median: dict[str, int]
    max: dict[str, int]


@dataclass(frozen=True)
class RequestCost:
    trace_id: str
    limit: str  # the first limit that the request ran into, if any
    spent: Consumption


class CostTally:
    """Sums up costs. It leaves out requests from an older hopguard, which counted nothing."""

    def __init__(self) -> None:
        self._amounts: dict[str, dict[str, Counter[int]]] = defaultdict(
            lambda: {name: Counter() for name in Consumption._fields}
        )
        self.costliest: list[RequestCost] = []  # the costliest first

    def add(self, chain: Chain) -> None:
        if chain.request and chain.request.spent is not None:
            columns = self._amounts[chain.limit_hit].values()
            for column, amount in zip(columns, chain.request.spent, strict=True):
                column[amount] += 1
            if any(chain.request.spent):
                one = RequestCost(chain.trace_id, chain.limit_hit, chain.request.spent)
                self.costliest = sorted([*self.costliest, one], key=_rank)[:COSTLIEST]

    def result(self) -> list[Cost]:
        return [
            Cost(
                limit=limit or None,
                requests=columns["tokens"].total(),
                median={name: median_high(amounts) for name, amounts in columns.items()},
                max={name: max(amounts) for name, amounts in columns.items()},
            )
            for limit, columns in sorted(self._amounts.items())
        ]


def _rank(one: RequestCost) -> tuple[int, int, int, str]:
    return -one.spent.tokens, -one.spent.model_calls, -one.spent.tool_calls, one.trace_id
