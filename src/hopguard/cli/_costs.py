"""What the requests that ran into a limit cost, beside those that didn't."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from hopguard.cli._medians import median_high
from hopguard.telemetry._chains.chain import Chain, Consumption


@dataclass(frozen=True)
class Cost:
    """Figures for one request, and no sums: a service's part repeats its caller's counts."""

    limit: str | None  # the first one that these requests ran into
    requests: int
    median: dict[str, int]
    max: dict[str, int]


class CostTally:
    """Leaves out the requests of an older hopguard, which counted nothing."""

    def __init__(self) -> None:
        self._amounts: dict[str, dict[str, Counter[int]]] = defaultdict(
            lambda: {name: Counter() for name in Consumption._fields}
        )

    def add(self, chain: Chain) -> None:
        if chain.request and chain.request.spent is not None:
            columns = self._amounts[chain.limit_hit].values()
            for column, amount in zip(columns, chain.request.spent, strict=True):
                column[amount] += 1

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
