"""What enforcing would add to each agent's prompts, from the spans of observe mode."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from hopguard.cli._medians import median_high
from hopguard.telemetry._chains.chain import Chain, Step


@dataclass(frozen=True)
class Additions:
    """One agent's figures. A run is one agent span, however many model calls it made."""

    agent: str
    runs: int  # those that recorded what enforcing would add
    added: int  # runs to which it would add anything
    with_words: int  # runs to which it would add the user's words
    withheld: int  # runs under verbatim="withhold"
    median_characters: int  # among the runs to which it would add anything
    max_characters: int
    total_characters: int
    unmeasured: int  # observed by a version that did not record this; not among `runs`
    unmeasured_missing: int  # the unmeasured runs whose prompt lacked the user's words


class AdditionTally:
    def __init__(self) -> None:
        self.unknown = 0  # observed requests whose agents have no spans
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._sizes: dict[str, Counter[int]] = defaultdict(Counter)

    def add(self, chain: Chain) -> None:
        if chain.request and chain.request.handoffs_only:
            # Only agents that broke a rule have spans here, and counting just those would mislead.
            self.unknown += chain.request.observed
            return
        for step in chain.steps("agent"):
            if _was_observed(step, chain):
                self._add_run(step)

    def _add_run(self, step: Step) -> None:
        counts = self._counts[step.name]
        if step.would_add is None:
            counts.update(unmeasured=1, missing=int(step.verbatim == "missing"))
            return
        withheld = step.verbatim == "withheld"
        counts.update(runs=1, with_words=int(step.would_add_words), withheld=int(withheld))
        # An attachment counts as the user's words, and has no characters.
        if step.would_add or step.would_add_words:
            self._sizes[step.name][step.would_add] += 1

    def result(self) -> list[Additions] | None:
        """Lists every observed agent, first those that would get the user's words."""
        if self.unknown and not self._counts:
            return None
        found = [
            _of_agent(name, counts, self._sizes[name]) for name, counts in self._counts.items()
        ]
        return sorted(found, key=lambda one: (-one.with_words, -one.total_characters, one.agent))


def _was_observed(step: Step, chain: Chain) -> bool:
    if step.would_add is not None:
        return True
    if chain.request:
        return chain.request.observed
    return step.verbatim == "missing" and not step.refused  # enforcing would have restored it


def _of_agent(agent: str, counts: Counter[str], sizes: Counter[int]) -> Additions:
    return Additions(
        agent=agent,
        runs=counts["runs"],
        added=sizes.total(),
        with_words=counts["with_words"],
        withheld=counts["withheld"],
        median_characters=median_high(sizes),
        max_characters=max(sizes, default=0),
        total_characters=sum(size * runs for size, runs in sizes.items()),
        unmeasured=counts["unmeasured"],
        unmeasured_missing=counts["missing"],
    )
