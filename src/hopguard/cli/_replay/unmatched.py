"""The rules that matched no agent or tool in the traces, and so were never put to the test."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches
from typing import NamedTuple

from hopguard.cli._replay.recording import Recording
from hopguard.core.constraints import is_glob, matches
from hopguard.core.policy import Policy


class Unmatched(NamedTuple):
    rule: str
    kind: str  # agent or tool
    name: str  # or a glob
    closest: str | None


class NamesSeen:
    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = {"agent": set(), "tool": set()}
        self._has_tool_spans = False

    def add(self, recording: Recording) -> None:
        agents, tools = self._seen.values()
        self._has_tool_spans |= not recording.handoffs_only
        for one in recording.steps:
            agents.add(one.step.agent)
            if one.step.kind == "tool":
                tools.update(one.names)
            elif one.step.violation != "unknown_receiver":
                agents.add(one.step.name)
            for tool, offered in ((one.note and one.note.hosted) or {}).items():
                tools.update((tool, *offered.aliases))

    def unmatched(self, policy: Policy) -> list[Unmatched]:
        found = []
        for rule, kind, name in _names_in(policy):
            seen = self._seen[kind] - {""} if is_glob(name) else self._seen[kind]
            if name in seen or (kind == "tool" and not self._has_tool_spans):
                continue
            if not (is_glob(name) and any(matches(one, [name]) for one in seen)):
                closest = get_close_matches(name, sorted(seen), n=1, cutoff=0.8)
                found.append(Unmatched(rule, kind, name, next(iter(closest), None)))
        return found


def _names_in(policy: Policy) -> Iterator[tuple[str, str, str]]:
    for rule in policy.constraints.rules:
        if rule.constraint.forbids is not None:
            yield f"constraint {rule.constraint.id}", "tool", rule.constraint.forbids
    for tool in policy.tool_rules.repeatable:
        yield "repeatable", "tool", tool
    for name, rules in {**policy.declared, **policy.globs}.items():
        yield f"agents.{name}", "agent", name
        for tool in rules.tools or ():
            yield f"agents.{name}.tools", "tool", tool
        for receiver in rules.hands_to or ():
            yield f"agents.{name}.hands_to", "agent", receiver
