"""What a guard enforces: its limits, its constraints and what it knows of each agent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from pydantic import BaseModel

from hopguard.core.constraints import ConstraintSet, compile_rules, is_glob, matches
from hopguard.core.errors import ConfigurationError, Mode
from hopguard.core.lazy import lazy
from hopguard.core.limits import HopLimits
from hopguard.core.records import ConstraintLike, HandoffPackage

Verbatim = Literal["restore", "require", "withhold", "off"]
Layout = Literal["separate", "merged"]
Limit = Literal["tools", "hands_to", "accepts"]
_CACHED_NAMES = 4096  # a model can make up names without end


class AgentOptions(TypedDict, total=False):
    """The options that ``@guard.agent`` and ``guard.declare`` share."""

    tools: Sequence[str] | None
    hands_to: Sequence[str] | None
    accepts: str | Sequence[str] | None
    team: str | None
    input_type: type[BaseModel] | None
    echo: Callable[[HandoffPackage], Any] | None
    history: Callable[[list[Any]], Iterable[Any]] | None
    description: str | None
    verbatim: Verbatim | None
    earlier_turns: int | None
    attachments: bool | None


@dataclasses.dataclass(frozen=True)
class AgentRules:
    """Checked `AgentOptions`. ``None`` means not set."""

    tools: tuple[str, ...] | None = None
    hands_to: tuple[str, ...] | None = None
    accepts: tuple[str, ...] | None = None
    team: str | None = None
    input_type: type[BaseModel] | None = None
    echo: Callable[[HandoffPackage], Any] | None = None
    history: Callable[[list[Any]], Iterable[Any]] | None = None
    description: str | None = None
    verbatim: Verbatim | None = None
    earlier_turns: int | None = None
    attachments: bool | None = None

    @lazy
    def sets_reading(self) -> bool:
        return any(getattr(self, name) is not None for name in Reading._fields)


NO_RULES = AgentRules()


class Reading(NamedTuple):
    """The options that decide what one agent is given to read."""

    verbatim: Verbatim
    earlier_turns: int | None
    attachments: bool
    history: Callable[[list[Any]], Iterable[Any]] | None

    def under(self, rules: AgentRules) -> Reading:
        """Return these options, but for those that ``rules`` set."""
        given = {name: getattr(rules, name) for name in self._fields}
        return self._replace(**{name: value for name, value in given.items() if value is not None})


class Declared(NamedTuple):
    """All that is declared for one name: under that name, and under the globs that match it."""

    rules: AgentRules  # the exact name's options, and where it has none, the longest glob's
    limits: dict[Limit, list[tuple[str, ...]]]  # every list applies
    reading: Reading


def _is_role(declared: str) -> bool:
    """A role such as "Analyst [EU]" reads as a glob, and is still that agent's name."""
    return " " in declared and "*" not in declared


def _given(rules: AgentRules) -> list[tuple[str, Any]]:
    pairs = ((name, getattr(rules, name)) for name in AgentOptions.__annotations__)
    return [(name, value) for name, value in pairs if value is not None]


def agent_rules(options: AgentOptions) -> AgentRules:
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if isinstance(given.get("accepts"), str):
        given["accepts"] = [given["accepts"]]
    for key, value in given.items():
        if key in ("tools", "hands_to", "accepts"):
            given[key] = names(key, value)
        elif key in ("echo", "history"):
            callback(key, value)
        elif key in ("team", "description"):
            require(isinstance(value, str), key, "a string", value)
        elif key == "verbatim":
            one_of(key, value, get_args(Verbatim))
        elif key == "earlier_turns":
            _count(key, value, 0)
        elif key == "attachments":
            require(isinstance(value, bool), key, "True or False", value)
        elif key == "input_type":
            is_model = isinstance(value, type) and issubclass(value, BaseModel)
            require(is_model, key, "a pydantic model", value)
        else:
            known = ", ".join(AgentOptions.__annotations__)
            raise ConfigurationError(f"`{key}` is not an agent option. The options are {known}.")
    for value in given.get("accepts", ()):
        if not (value.startswith("team:") and value != "team:"):
            one_of("accepts", value, ("all", "none", "self", "other", "team:NAME"))
    return AgentRules(**given)


def require(ok: bool, option: str, wanted: str, value: object) -> None:
    if not ok:
        raise ConfigurationError(f"`{option}` must be {wanted}, not {value!r}.")


def one_of(option: str, value: object, choices: tuple[str, ...]) -> None:
    require(value in choices, option, f"one of {', '.join(map(repr, choices))}", value)


def callback(option: str, value: object) -> None:
    require(value is None or callable(value), option, "a function", value)


def a_name(option: str, value: object) -> None:
    require(isinstance(value, str) and bool(value.strip()), option, "a name", value)


def names(option: str, value: Any) -> tuple[str, ...]:
    require(isinstance(value, Iterable) and not isinstance(value, str), option, "a list", value)
    listed = tuple(value)
    require(all(isinstance(n, str) and n for n in listed), option, "a list of names", value)
    return listed


def _count(option: str, value: object, least: int) -> None:
    ok = isinstance(value, int) and not isinstance(value, bool) and value >= least
    require(ok, option, f"a whole number, {least} or more", value)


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
    ) -> None:
        a_name("name", name)
        _count("max_hops", max_hops, 0)
        if max_total_hops is not None:
            _count("max_total_hops", max_total_hops, 0)
        if max_repeats is not None:
            _count("max_repeats", max_repeats, 1)
        one_of("mode", mode, get_args(Mode))
        one_of("verbatim", verbatim, get_args(Verbatim))
        one_of("layout", layout, get_args(Layout))
        shared = agent_rules({"earlier_turns": earlier_turns, "attachments": attachments})
        self.name = name
        total = max(100, max_hops) if max_total_hops is None else max_total_hops
        self.limits = HopLimits(max_hops, total, max_repeats)
        self.constraints = ConstraintSet(compile_rules(constraints))
        self.patterns = names("agents", agents)
        self.mode = mode
        self.layout = layout
        self.redact = redact
        self.default_reading = Reading(verbatim, None, False, None).under(shared)
        self.most_earlier_turns = 0  # that any one agent asks for
        self.declared: dict[str, AgentRules] = {}
        self.globs: dict[str, AgentRules] = {}
        self._by_name: dict[str, Declared] = {}
        self.routed = False  # whether any agent has a rule on its handoffs

    def declare(self, name: str, rules: AgentRules, *, exact: bool = False) -> None:
        """Add to what is known of an agent, or of all that a glob matches unless it is ``exact``.

        Code can't quietly loosen a policy file.
        """
        a_name("name", name)
        table = self.globs if is_glob(name) and not exact else self.declared
        known = table.get(name, NO_RULES)
        new = dict(_given(rules))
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
        table[name] = dataclasses.replace(known, **new)
        self.allow_for(rules)
        self._by_name = {}

    def allow_for(self, rules: AgentRules) -> None:
        """Note an agent's wish for earlier turns, which envelopes and cache keys must then hold."""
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
        given = [pair for rules in matching for pair in _given(rules)]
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
        """A decorator's setting comes first, then the one declared, then the guard's."""
        reading = self.of(name).reading
        return reading.under(own) if own.sets_reading else reading

    def knows(self, name: str) -> bool:
        named = name in self.declared or (name in self.globs and _is_role(name))
        return named or matches(name, self.patterns)

    def names(self) -> list[str]:
        """Every agent known by its own name, not only by a glob."""
        listed = (p for p in self.patterns if not is_glob(p))
        roles = filter(_is_role, self.globs)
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
