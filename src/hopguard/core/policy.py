"""What a guard enforces: its limits, its constraints and what it knows of each agent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypedDict, get_args

from pydantic import BaseModel

from hopguard.core.constraints import ConstraintSet, compile_rules, matches
from hopguard.core.errors import ConfigurationError, Mode
from hopguard.core.limits import HopLimits
from hopguard.core.records import ConstraintLike, HandoffPackage

Verbatim = Literal["restore", "require", "off"]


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


NO_RULES = AgentRules()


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
        elif key == "input_type":
            is_model = isinstance(value, type) and issubclass(value, BaseModel)
            require(is_model, key, "a pydantic model", value)
        else:
            known = ", ".join(vars(NO_RULES))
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
    ) -> None:
        a_name("name", name)
        _count("max_hops", max_hops, 0)
        if max_total_hops is not None:
            _count("max_total_hops", max_total_hops, 0)
        if max_repeats is not None:
            _count("max_repeats", max_repeats, 1)
        one_of("mode", mode, get_args(Mode))
        one_of("verbatim", verbatim, get_args(Verbatim))
        self.name = name
        total = max(100, max_hops) if max_total_hops is None else max_total_hops
        self.limits = HopLimits(max_hops, total, max_repeats)
        self.constraints = ConstraintSet(compile_rules(constraints))
        self.patterns = names("agents", agents)
        self.mode = mode
        self.verbatim = verbatim
        self.declared: dict[str, AgentRules] = {}
        self.tooled: set[str] = set()  # the agents that have a list of tools
        self.routed = False  # whether any agent has a rule on its handoffs

    def declare(self, name: str, rules: AgentRules) -> None:
        """Add to what is known of an agent. Code can't quietly loosen a policy file."""
        a_name("name", name)
        known = self.declared.get(name, NO_RULES)
        new = {key: value for key, value in vars(rules).items() if value is not None}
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
        if "tools" in new:
            self.tooled.add(name)
        self.declared[name] = dataclasses.replace(known, **new)

    def rules(self, name: str) -> AgentRules:
        return self.declared.get(name, NO_RULES)

    def verbatim_for(self, name: str, own: AgentRules) -> Verbatim:
        """A decorator's setting comes first, then the one declared, then the guard's."""
        return own.verbatim or self.rules(name).verbatim or self.verbatim

    def knows(self, name: str) -> bool:
        return name in self.declared or matches(name, self.patterns)

    def names(self) -> list[str]:
        """Every agent known by its own name, not only by a glob."""
        listed = (p for p in self.patterns if not any(char in p for char in "*?["))
        return list(dict.fromkeys([*self.declared, *listed]))

    def accepts(self, receiver: str, sender: str) -> bool:
        wanted = self.rules(receiver).accepts
        if wanted is None:
            return True
        team = self.rules(sender).team
        offered = ("all", "self" if sender == receiver else "other", team and f"team:{team}")
        return any(value in offered for value in wanted)

    def allows(self, sender: str, receiver: str) -> bool:
        routes = self.rules(sender).hands_to
        return (routes is None or matches(receiver, routes)) and self.accepts(receiver, sender)
