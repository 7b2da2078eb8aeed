"""The values of a draft: each limit with its margin, and each agent's lists."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hopguard import Budget, Guard
from hopguard.cli._draft.evidence import Evidence
from hopguard.cli._draft.needs import Figure, ListKey, Needs
from hopguard.cli._draft.spelling import Patterns, can_be_written

BUDGET: tuple[Figure, ...] = ("tool_calls", "model_calls")


class Margin(NamedTuple):
    apply: Callable[[int], int]
    words: str


_HALF = Margin(lambda most: most + max(-(-most // 2), 2), "plus half, and at least 2 more")
_DOUBLE = Margin(lambda most: most + max(most, 5), "doubled, and at least 5 more")
MARGINS: dict[Figure, Margin] = {
    "max_hops": _HALF,
    "max_total_hops": _HALF,
    "max_repeats": Margin(lambda most: max(most + 1, 2), "plus 1, and at least 2"),
    "max_tool_repeats": Margin(lambda most: max(2 * most, 4), "doubled, and at least 4"),
    "corrections": Margin(lambda most: max(most + 1, 2), "plus 1, and at least 2"),
    "tool_calls": _DOUBLE,
    "model_calls": _DOUBLE,
}


@dataclass(frozen=True)
class DraftRules:
    limits: dict[Figure, int]
    repeatable: list[str]
    lists: dict[tuple[str, ListKey], list[str]]
    require_request: bool

    def guard(self, patterns: Patterns) -> Guard:
        """A guard that refuses what the file would."""
        options: dict[str, Any] = {str(key): value for key, value in self.limits.items()}
        guard = Guard(
            budget=Budget(**{key: options.pop(key, None) for key in BUDGET}),
            repeatable=map(patterns.of, self.repeatable),
            require_request=self.require_request,
            **options,
        )
        for (agent, key), names in self.lists.items():
            listed: Any = {key: [patterns.of(name) for name in names]}
            guard.declare(patterns.of(agent), **listed)
        return guard


def draft_rules(evidence: Evidence, without: Needs | None = None) -> DraftRules:
    """Drafts the rules. With ``without``, leaves that request out, to test it against the rest.

    Only the lists that bear on that request are drafted then.
    """
    own, healthy = without or Needs(), evidence.healthy - (without is not None)
    limits: dict[Figure, int] = {}
    for figure, margin in MARGINS.items():
        peak, value = evidence.peaks[figure], own.figures.get(figure)
        most = peak.without(value)
        shown_by_all = peak.requests - (value is not None) == healthy
        # 0 means it wasn't counted.
        if shown_by_all and (most or figure != "model_calls"):
            limits[figure] = margin.apply(most)
    lists = {}
    for key in own.lists if without else evidence.has_list:
        counts, mine = evidence.lists[key], own.lists.get(key, set())
        names = sorted(n for n in (mine if without else counts) if counts[n] > (n in mine))
        streamed = evidence.streamed[key[0]] > (key[0] in own.streamed)
        unseen = key[1] == "tools" and (evidence.handoffs_only or streamed)
        unnamed = not all(map(can_be_written, [key[0], *names]))
        if evidence.has_list[key] > (key in own.lists) and not (
            unseen or unnamed or key in evidence.in_code
        ):
            lists[key] = names
    repeatable = [n for n, count in evidence.repeated.items() if count > (n in own.repeated)]
    if not all(map(can_be_written, repeatable)):
        limits.pop("max_tool_repeats", None)
        repeatable = []
    return DraftRules(limits, sorted(repeatable), lists, require_request=not evidence.outside)
