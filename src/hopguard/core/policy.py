"""What a guard enforces: its limits, its constraints and what it knows of each agent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import get_args

from hopguard.core.budget import Budget
from hopguard.core.constraints import ConstraintSet, compile_rules, is_glob, matches
from hopguard.core.errors import ConfigurationError, Mode
from hopguard.core.limits import HopLimits
from hopguard.core.options import (
    NO_RULES,
    AgentRules,
    Declared,
    Layout,
    Limit,
    Reading,
    Verbatim,
    a_name,
    agent_rules,
    count,
    given_in,
    is_role,
    names,
    one_of,
    require,
)
from hopguard.core.records import ConstraintLike
from hopguard.core.tool_log import ToolRules

_CACHED_NAMES = 4096  # a model can make up names without end


class Policy:
    def __init__(
        self,
        *,
        name: str,
        max_hops: int,
        max_total_hops: int | None,
        max_repeats: int | None,
        constraints: Iterable[ConstraintLike],
        agents: Iterable[str],
        mode: Mode,
        verbatim: Verbatim,
        earlier_turns: int | None,
        attachments: bool,
        layout: Layout,
        redact: Callable[[str], str] | None,
        corrections: int,
        max_tool_repeats: int | None,
        repeatable: Iterable[str],
        inherit_tools: bool,
        budget: Budget | None,
    ) -> None:
        a_name("name", name)
        count("max_hops", max_hops, 0)
        if max_total_hops is not None:
            count("max_total_hops", max_total_hops, 0)
        if max_repeats is not None:
            count("max_repeats", max_repeats, 1)
        one_of("mode", mode, get_args(Mode))
        one_of("verbatim", verbatim, get_args(Verbatim))
        one_of("layout", layout, get_args(Layout))
        shared = agent_rules({"earlier_turns": earlier_turns, "attachments": attachments})
        count("corrections", corrections, 0)
        if max_tool_repeats is not None:
            count("max_tool_repeats", max_tool_repeats, 1)
        require(isinstance(inherit_tools, bool), "inherit_tools", "True or False", inherit_tools)
        require(budget is None or isinstance(budget, Budget), "budget", "a hopguard.Budget", budget)
        self.corrections = corrections
        self.tool_rules = ToolRules(
            max_tool_repeats, names("repeatable", repeatable), inherit_tools
        )
        self.budget = None if budget == Budget() else budget
        self.name = name
        total = max(100, max_hops) if max_total_hops is None else max_total_hops
        self.limits = HopLimits(max_hops, total, max_repeats)
        self.constraints = ConstraintSet(compile_rules(constraints))
        self.patterns = names("agents", agents)
        self.mode = mode
        self.layout = layout
        self.redact = redact
        self.default_reading = Reading(verbatim, None, False, None).under(shared)
        self.most_earlier_turns = 0  # the most that any one agent asks for
        self.declared: dict[str, AgentRules] = {}
        self.globs: dict[str, AgentRules] = {}
        self._pinned: dict[str, AgentRules] = {}  # the part of `declared` that no decorator gave
        self._by_name: dict[str, Declared] = {}
        self.routed = False  # whether any agent has a rule on its handoffs
        self.limits_tools = False  # whether any has a list of tools

    def declare(
        self, name: str, rules: AgentRules, *, exact: bool = False, anew: bool = False
    ) -> None:
        """Add rules for an agent. ``name`` may be a glob, unless ``exact`` is set.

        Conflicting limits raise, so code can't quietly loosen a policy file. ``anew`` drops what
        earlier decorators said.
        """
        a_name("name", name)
        table = self.globs if is_glob(name) and not exact else self.declared
        known = (self._pinned if anew else table).get(name, NO_RULES)
        new = dict(given_in(rules))
        for key in ("tools", "hands_to", "accepts", "team"):
            old = getattr(known, key)
            if key in new and old is not None and old != new[key]:
                raise ConfigurationError(
                    f"Agent {name!r} is given `{key}` twice, as {old!r} and as {new[key]!r}. "
                    "Set it in one place."
                )
        self.routed = self.routed or not new.keys().isdisjoint(
            ("hands_to", "accepts", "input_type")
        )
        self.limits_tools = self.limits_tools or "tools" in new
        table[name] = dataclasses.replace(known, **new)
        if not exact:
            self._pinned[name] = dataclasses.replace(self._pinned.get(name, NO_RULES), **new)
        self.allow_for(rules)
        self._by_name = {}

    def description_of(self, name: str, *, anew: bool) -> str | None:
        return (self._pinned.get(name, NO_RULES) if anew else self.rules(name)).description

    def allow_for(self, rules: AgentRules) -> None:
        """Note how many earlier turns an agent wants: envelopes and cache keys must hold them."""
        self.most_earlier_turns = max(self.most_earlier_turns, rules.earlier_turns or 0)

    def of(self, name: str) -> Declared:
        cache = self._by_name  # `declare` replaces it, so a stale result can't get in
        if (found := cache.get(name)) is None:
            found = self._gather(name)
            if len(cache) < _CACHED_NAMES:
                cache[name] = found
        return found

    def _gather(self, name: str) -> Declared:
        globs = sorted((glob for glob in list(self.globs) if matches(name, [glob])), key=len)
        matching = [*(self.globs[glob] for glob in globs), self.declared.get(name, NO_RULES)]
        given = [pair for rules in matching for pair in given_in(rules)]
        limits = {limit: [v for k, v in given if k == limit] for limit in get_args(Limit)}
        rules = AgentRules(**dict(given))
        return Declared(rules, limits, self.default_reading.under(rules))

    def rules(self, name: str) -> AgentRules:
        return self.of(name).rules

    def limits_on(self, name: str, limit: Limit, own: AgentRules) -> list[tuple[str, ...]]:
        """Return each list that binds the agent, its decorator's too."""
        declared, its_own = self.of(name).limits[limit], getattr(own, limit)
        return declared if its_own is None else [*declared, its_own]

    def reading(self, name: str, own: AgentRules) -> Reading:
        """Return an agent's reading options: its decorator's, else declared, else the guard's."""
        reading = self.of(name).reading
        return reading.under(own) if own.sets_reading else reading

    def knows(self, name: str) -> bool:
        named = name in self.declared or (name in self.globs and is_role(name))
        return named or matches(name, self.patterns)

    def names(self) -> list[str]:
        """Every agent known by its own name, not only by a glob."""
        listed = (p for p in self.patterns if not is_glob(p))
        roles = filter(is_role, self.globs)
        return list(dict.fromkeys([*self.declared, *roles, *listed]))

    def accepts(self, receiver: str, sender: str) -> bool:
        return self.refusing(receiver, sender) is None

    def refusing(self, receiver: str, sender: str) -> tuple[str, ...] | None:
        """Return the receiver's ``accepts`` that leaves the sender out, if one does."""
        team = self.rules(sender).team
        offered = {"all", "self" if sender == receiver else "other", team and f"team:{team}"}
        return next(filter(offered.isdisjoint, self.of(receiver).limits["accepts"]), None)

    def allows(self, sender: str, receiver: str) -> bool:
        lists = self.of(sender).limits["hands_to"]
        return all(matches(receiver, routes) for routes in lists) and self.accepts(receiver, sender)
