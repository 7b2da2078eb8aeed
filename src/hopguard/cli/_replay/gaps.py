"""The rules that a recording has too little in it to decide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hopguard.cli._replay.recording import Recording
from hopguard.core.constraints import ConstraintSet, Rule, matches
from hopguard.core.options import NO_RULES
from hopguard.core.policy import Policy
from hopguard.telemetry._names import CAPTURE_CONTENT

NO_ARGUMENTS = (
    "its condition reads arguments, which were not recorded. "
    f"Record test traffic with {CAPTURE_CONTENT}=SPAN_ONLY, which records users' text too"
)
NO_ANSWER = "it needs an approval, and nobody was asked in the recording"
UNREAD_STREAM = (
    "an agent returned a stream, and the traces don't show which calls were that agent's. "
    'Record again with this policy, and mode="observe"'
)
_NO_NOTES = 'the spans lack the counts that it needs. Record again with mode="observe"'
_CARRIED = "part of the request ran before a pause, or in another service"
_LOST = "some of the request's spans are not in these traces"
_HANDOFFS_ONLY = 'under spans="handoffs", agents and tools have no spans'
_DIVERGED = "it depends on what the agents would do after a blocked call"
_ON_TEXT = ("request_altered", "constraint_dropped", "constraint_altered", "invalid_input")


class Gap(NamedTuple):
    rule: str
    reason: str


class Decidable:
    """Sorts a policy's constraints by whether a call's record can decide them."""

    def __init__(self, policy: Policy) -> None:
        self._rules = policy.constraints.rules
        self._sets: dict[tuple[bool, str], ConstraintSet] = {}

    def among(self, has_arguments: bool, no_history: str) -> ConstraintSet:
        key = has_arguments, no_history
        if key not in self._sets:
            self._sets[key] = ConstraintSet([r for r in self._rules if not why_not(r, *key)])
        return self._sets[key]


def why_not(rule: Rule, has_arguments: bool, no_history: str) -> str:
    """Say why a call can't be judged by this constraint, if it can't."""
    if rule.condition is not None and rule.condition.arguments != frozenset() and not has_arguments:
        return NO_ARGUMENTS
    return no_history if rule.reads_tool_log else ""


def lacking(recording: Recording) -> str:
    """Say why the recording doesn't show the full order and repeats of its steps, or ""."""
    if recording.handoffs_only:
        return _HANDOFFS_ONLY
    if recording.lost and not recording.outside:
        return _LOST
    if recording.carried:
        return _CARRIED
    return "" if recording.ending is not None else _NO_NOTES


def gaps_in(recording: Recording, policy: Policy, *, blocked: bool) -> Iterator[Gap]:
    """Yield the rules that can't be judged, for a request that the replay didn't stop.

    ``blocked`` says that the policy blocks a call that ran in the recording.
    """
    if recording.outside:
        return
    why = lacking(recording)
    if why == _LOST:
        yield Gap("every rule", why)
        return
    if recording.chain.outcome in ("stopped", "last_answer"):
        yield Gap("every rule", "the recording ends at a stop that this policy would not make")
    for step in recording.chain.violations:
        if step.violation in _ON_TEXT:
            yield Gap(step.violation, "the recording broke it, and the text is not in the traces")
    yield from _repeats(recording, policy, why, blocked)
    yield from _budget(recording, policy, why)
    yield from _prompts(recording, policy)
    if recording.handoffs_only:
        if policy.limits_tools:
            yield Gap("tools", why)
        for rule in policy.constraints.rules:
            if rule.constraint.forbids is not None:
                yield Gap(f"constraint {rule.constraint.id}", why)


def _repeats(recording: Recording, policy: Policy, why: str, blocked: bool) -> Iterator[Gap]:
    """Yield the limits on repeats that can't be judged.

    A step that occurs no more often than its limit can't have broken it, whatever was said.
    """
    most, rules = policy.limits.max_repeats, policy.tool_rules
    if rules.max_repeats is not None and not (why or recording.counted):
        yield Gap("max_tool_repeats", "too many calls never came to the gate for all to be noted")
    if not (why or blocked):
        return
    seen = Counter((one.step.kind, one.step.agent, one.step.name) for one in recording.steps)
    if most is not None and (recording.ending is None or recording.carried or blocked):
        edges = (n for (kind, _, _), n in seen.items() if kind == "handoff")
        if recording.carried or max(edges, default=0) > most:
            yield Gap("max_repeats", why or _DIVERGED)
    if rules.max_repeats is not None and why:
        calls = (
            n
            for (kind, _, name), n in seen.items()
            if kind == "tool" and not matches(name, rules.repeatable)
        )
        unseen = recording.carried or recording.handoffs_only
        # Each model call may have asked for a tool that doesn't exist, which leaves no span.
        spent = recording.chain.request and recording.chain.request.spent
        most_calls = max([spent.model_calls if spent else 0, *calls])
        if unseen or most_calls > rules.max_repeats:
            yield Gap("max_tool_repeats", why)


def _budget(recording: Recording, policy: Policy, why: str) -> Iterator[Gap]:
    budget, request = policy.budget, recording.chain.request
    if budget is None or request is None:
        return
    noted, spent = recording.ending is not None, request.spent
    if budget.tool_calls is not None and spent is None and recording.handoffs_only:
        yield Gap("budget.tool_calls", why)
    if budget.model_calls is not None and spent is None:
        yield Gap("budget.model_calls", _NO_NOTES)
    # The last model call may overspend, and no check may come after it.
    if budget.tokens is not None and not noted and (spent is None or spent.tokens >= budget.tokens):
        yield Gap("budget.tokens", _NO_NOTES)
    if request.separate and not noted:
        yield Gap("budget", _NO_NOTES)
    if budget.seconds is not None:
        if recording.carried:
            yield Gap("budget.seconds", _CARRIED)
        elif recording.seconds > budget.seconds and not has_clock(recording):
            waited = "the wait for an approval doesn't count, and its length was not recorded"
            yield Gap("budget.seconds", waited if noted else _NO_NOTES)


def has_clock(recording: Recording) -> bool:
    """Whether its notes have the time that a budget would count."""
    return recording.ending is not None and not any(one.step.approval for one in recording.steps)


def _prompts(recording: Recording, policy: Policy) -> Iterator[Gap]:
    for one in recording.steps:
        step = one.step
        unseen = recording.handoffs_only and step.kind == "handoff"
        unsure = step.kind == "agent" and step.hop and step.verbatim != "present"
        if (unseen or unsure) and policy.reading(step.name, NO_RULES).verbatim == "require":
            reason = "the spans don't show that each prompt had the user's words"
            yield Gap('verbatim = "require"', reason)
