"""What the requests that ran into a limit cost, beside those that didn't."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import median_high

from hopguard.telemetry._chains.chain import Chain, Consumption


@dataclass(frozen=True)
class Cost:
    """Figures for one request, and no sums: a service's part repeats its caller's counts."""

    limit: str | None  # the first one that these requests ran into
    requests: int
    median: dict[str, int]
    max: dict[str, int]


def costs(chains: list[Chain]) -> list[Cost]:
    """Leaves out the requests of an older hopguard, which counted nothing."""
    groups = defaultdict(list)
    for chain in chains:
        if chain.request and chain.request.spent is not None:
            groups[chain.limit_hit].append(chain.request.spent)
    return [_of_group(limit, spent) for limit, spent in sorted(groups.items())]


def _of_group(limit: str, spent: list[Consumption]) -> Cost:
    columns = dict(zip(Consumption._fields, zip(*spent, strict=True), strict=True))
    return Cost(
        limit=limit or None,
        requests=len(spent),
        median={name: median_high(values) for name, values in columns.items()},
        max={name: max(values) for name, values in columns.items()},
    )
