"""``guard.check()``: mistakes in a guard's set-up that would otherwise pass in silence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hopguard._api.agent import AgentCatalog
from hopguard._runtime.config import GuardConfig
from hopguard.core import near_names
from hopguard.core.constraints import matches
from hopguard.core.policy import Policy


@dataclass(frozen=True)
class Finding:
    kind: Literal["unmatched_tool", "route_to_nobody", "no_prompt", "no_approver", "agent_name"]
    subject: str
    """The constraint's ID or the agent's name."""
    message: str

    def __str__(self) -> str:
        return self.message


def check(config: GuardConfig, catalog: AgentCatalog, tools: set[str]) -> list[Finding]:
    return [
        *_tools(config.policy, tools),
        *_routes(config.policy, config.fallback),
        *_prompts(config.policy, catalog),
        *_approvals(config),
        *_names(config, catalog),
    ]


def routes(policy: Policy) -> list[tuple[str, str]]:
    names = policy.names()
    return [
        (sender, receiver)
        for sender in names
        for receiver in names
        if policy.allows(sender, receiver)
        and (sender != receiver or sender in (policy.rules(sender).hands_to or ()))
    ]


def _tools(policy: Policy, tools: set[str]) -> Iterator[Finding]:
    def unmatched(pattern: str) -> bool:
        return pattern not in tools and not any(matches(tool, [pattern]) for tool in tools)

    for rule in policy.constraints.rules:
        id_, pattern = rule.constraint.id, rule.constraint.forbids
        if pattern is not None and unmatched(pattern):
            message = f"Constraint {id_} forbids {pattern!r}, which matches no tool."
            yield Finding("unmatched_tool", id_, message)
    for name, rules in {**policy.globs, **policy.declared}.items():
        for pattern in filter(unmatched, rules.tools or ()):
            message = f"Agent {name!r} may call {pattern!r}, which matches no tool."
            yield Finding("unmatched_tool", name, message)


def _routes(policy: Policy, fallback: str | None) -> Iterator[Finding]:
    names = policy.names()
    teams = {
        f"team:{rules.team}"
        for rules in (*policy.declared.values(), *policy.globs.values())
        if rules.team
    }
    for name, rules in {**policy.globs, **policy.declared}.items():
        for pattern in rules.hands_to or ():
            targets = [other for other in names if matches(other, [pattern])]
            pairs = [(target, s) for target in targets for s in names if matches(s, [name])]
            if not targets and not policy.knows(pattern):
                message = f"Agent {name!r} hands to {pattern!r}, which matches no agent."
                message += " If it is a framework's, declare it by its own name."
                yield Finding("route_to_nobody", name, message)
            elif pairs and not any(policy.accepts(*pair) for pair in pairs):
                message = f"Agent {name!r} hands to {pattern!r}, which doesn't accept it."
                yield Finding("route_to_nobody", name, message)
        for value in rules.accepts or ():
            if value.startswith("team:") and value not in teams:
                message = f"Agent {name!r} accepts {value!r}, but no agent is on that team."
                yield Finding("route_to_nobody", name, message)
    if fallback is not None and not policy.knows(fallback):
        yield Finding("route_to_nobody", fallback, f"The fallback {fallback!r} is no agent.")


def _prompts(policy: Policy, catalog: AgentCatalog) -> Iterator[Finding]:
    for name, namesakes in catalog.items():
        for decorated in namesakes:
            if decorated.prompt is None and policy.reading(name, decorated.rules).verbatim != "off":
                subject = name or getattr(decorated.fn, "__name__", "name_from")
                message = (
                    f"Agent {subject!r} has no prompt to check. Name its parameter with prompt=, "
                    'or say verbatim="off".'
                )
                yield Finding("no_prompt", subject, message)


def _approvals(config: GuardConfig) -> Iterator[Finding]:
    for rule in config.policy.constraints.carried if config.approver is None else ():
        if rule.constraint.unless_approved:
            id_ = rule.constraint.id
            yield Finding("no_approver", id_, f"Constraint {id_} needs Guard(approver=...).")


def _names(config: GuardConfig, catalog: AgentCatalog) -> Iterator[Finding]:
    for name, (first, *others) in catalog.items():
        for clash in filter(None, (decorated.clash_with(first) for decorated in others)):
            yield Finding("agent_name", name, clash)
    # Limits on a misspelt name leave the real agent free.
    real = {*catalog, *config.agents_met}
    for agent in sorted(real):
        if agent and not near_names.has_limits(config.policy, agent):
            for name, message in near_names.agent_slips(config.policy, agent, real):
                yield Finding("agent_name", name, message)
