"""An agent's options, and the checks on any option's value."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from pydantic import BaseModel

from hopguard.core.errors import ConfigurationError
from hopguard.core.lazy import lazy
from hopguard.core.records import HandoffPackage

Verbatim = Literal["restore", "require", "withhold", "off"]
Spans = Literal["all", "handoffs"]
Layout = Literal["separate", "merged"]
Limit = Literal["tools", "hands_to", "accepts"]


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
    inherited: tuple[tuple[str, ...], ...] = ()  # the `tools` of its callers in another process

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
        """Return these options, overridden by any that ``rules`` sets."""
        given = {name: getattr(rules, name) for name in self._fields}
        return self._replace(**{name: value for name, value in given.items() if value is not None})


class Declared(NamedTuple):
    """All that is declared for one name: under that name, and under the globs that match it."""

    rules: AgentRules  # the exact name's options, and where it has none, the longest glob's
    limits: dict[Limit, list[tuple[str, ...]]]  # every list applies
    reading: Reading


def is_role(declared: str) -> bool:
    """Whether a name that looks like a glob, such as "Analyst [EU]", is an agent's role."""
    return " " in declared and "*" not in declared


def given_in(rules: AgentRules) -> list[tuple[str, Any]]:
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
            count(key, value, 0)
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


def count(option: str, value: object, least: int) -> None:
    ok = isinstance(value, int) and not isinstance(value, bool) and value >= least
    require(ok, option, f"a whole number, {least} or more", value)
