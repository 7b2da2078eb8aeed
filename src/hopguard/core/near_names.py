"""Finding names in rules that look misspelt, since such a rule silently matches nothing."""

from __future__ import annotations

import difflib
import re
from collections.abc import Container, Iterable, Iterator

from hopguard.core.constraints import Rule, is_glob, matches
from hopguard.core.errors import quote
from hopguard.core.options import AgentRules
from hopguard.core.policy import Policy

_QUOTED = re.compile(r"""['"]([\w .-]+)['"]""")
_CLOSE = 0.85


def agent_slips(policy: Policy, agent: str, real: Container[str]) -> Iterator[tuple[str, str]]:
    """Yield each declared name that looks like a misspelling of ``agent``, with a warning.

    ``real`` holds the names that are known to belong to real agents.
    """
    for name, rules in [*policy.declared.items(), *policy.globs.items()]:
        if name in real or matches(name, policy.patterns) or matches(agent, [name]):
            continue
        if _binds(rules) and _is_near(agent, name):
            yield name, f"Rules are set for {name!r}, and none for {quote(agent)}. Is that a slip?"


def has_limits(policy: Policy, agent: str) -> bool:
    return _binds(policy.rules(agent))


def _binds(rules: AgentRules) -> bool:
    limits = (rules.tools, rules.hands_to, rules.accepts)
    return limits != (None, None, None) or rules.verbatim == "withhold"


def tool_slips(rules: Iterable[Rule], names: Iterable[str], real: Container[str]) -> Iterator[str]:
    """Yield a warning for each name in ``rules`` that looks like a misspelling of this tool.

    Tools that differ in a word are often both real, so only variants of one spelling are reported.
    """
    tool, *aliases = names
    for rule in rules:
        constraint = rule.constraint
        quoted = _QUOTED.findall(constraint.when or "") if rule.reads_tool_log else []
        for named in filter(None, [constraint.forbids, *quoted]):
            if named in real or any(matches(name, [named]) for name in (tool, *aliases)):
                continue
            if _spelt_alike(tool, named):
                yield (
                    f"Constraint {constraint.id} names {named!r}, which doesn't match the tool "
                    f"{quote(tool)}. Is that a slip?"
                )


def _bare(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.casefold())


def _spelt_alike(name: str, pattern: str) -> bool:
    if is_glob(pattern):
        return matches(name.casefold().replace("-", "_"), [pattern.casefold().replace("-", "_")])
    return _bare(name).removesuffix("s") == _bare(pattern).removesuffix("s")


def _is_near(agent: str, name: str) -> bool:
    if _spelt_alike(agent, name):
        return True
    ours, theirs = (_bare(one).replace("&", "and").replace("agent", "") for one in (agent, name))
    if re.findall(r"\d+", ours) != re.findall(r"\d+", theirs):
        return False  # worker1 is not worker2
    return difflib.SequenceMatcher(None, ours, theirs).ratio() >= _CLOSE
