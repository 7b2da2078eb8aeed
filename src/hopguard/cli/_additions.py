"""What enforcing would add to each agent's prompts, from the spans of observe mode."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import median_high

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
    unmeasured_missing: int  # those of them whose prompt lacked the user's words


def additions(chains: list[Chain]) -> list[Additions]:
    """Lists every observed agent, first those that would get the user's words."""
    runs = defaultdict(list)
    for chain in chains:
        for step in chain.steps("agent"):
            if _was_observed(step, chain):
                runs[step.name].append(step)
    found = [_of_agent(agent, steps) for agent, steps in runs.items()]
    return sorted(found, key=lambda one: (-one.with_words, -one.total_characters, one.agent))


def _was_observed(step: Step, chain: Chain) -> bool:
    if step.would_add is not None:
        return True
    if chain.request:
        return chain.request.observed
    return step.verbatim == "missing" and not step.refused  # enforcing would have restored it


def _of_agent(agent: str, steps: list[Step]) -> Additions:
    measured = [step for step in steps if step.would_add is not None]
    unmeasured = [step for step in steps if step.would_add is None]
    # An attachment counts as the user's words, and has no characters.
    sizes = [step.would_add or 0 for step in measured if step.would_add or step.would_add_words]
    return Additions(
        agent=agent,
        runs=len(measured),
        added=len(sizes),
        with_words=sum(step.would_add_words for step in measured),
        withheld=sum(step.verbatim == "withheld" for step in measured),
        median_characters=median_high(sizes or [0]),
        max_characters=max(sizes, default=0),
        total_characters=sum(sizes),
        unmeasured=len(unmeasured),
        unmeasured_missing=sum(step.verbatim == "missing" for step in unmeasured),
    )
