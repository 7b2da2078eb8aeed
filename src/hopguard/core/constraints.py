"""The ledger's own copy of the constraints: indexed, rendered and hashed."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from pydantic import ValidationError

from hopguard.core.conditions import compile_condition, reads_tool_log
from hopguard.core.errors import ConfigurationError
from hopguard.core.lazy import lazy
from hopguard.core.records import Constraint, ConstraintLike, describe
from hopguard.core.verbatim import render_constraints

MAX_CONSTRAINTS = 10_000
_CACHED_TOOLS = 4096  # a model can make up tool names without end
_WHO = re.compile(r"(?<![.\w])(agent|path|hop)\b")
_DEFAULTS = {n: f.default for n, f in Constraint.model_fields.items() if not f.is_required()}


def is_glob(name: str) -> bool:
    return any(char in name for char in "*?[")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def record_of(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a constraint's non-default fields, so that adding a field changes no digest."""
    return {
        str(name): value
        for name, value in fields.items()
        if name not in _DEFAULTS
        or type(value) is not type(_DEFAULTS[name])
        or value != _DEFAULTS[name]
    }


def canonical(record: Mapping[str, Any]) -> str:
    return json.dumps(record, sort_keys=True, separators=(",", ":"))


def digest_of(canonicals: Iterable[str]) -> str:
    return hashlib.sha256(f"[{','.join(sorted(canonicals))}]".encode()).hexdigest()


def explain(error: Exception, root: str | None = None) -> str:
    """Name each faulty field and its cause, without its value. Any other error keeps its text.

    ``root`` replaces the first part of each field's path, for a value that was checked in a tuple.
    """
    if not isinstance(error, ValidationError):
        return str(error)
    causes = []
    for problem in error.errors()[:5]:
        path = problem["loc"] if root is None else (root, *problem["loc"][1:])
        causes.append(f"{'.'.join(map(str, path)) or 'value'}: {problem['msg']}")
    return "; ".join(causes)


class Rule:
    """One constraint, checked and compiled. Agents only ever get copies of it."""

    __slots__ = ("condition", "constraint", "key", "reads_tool_log", "record")

    def __init__(self, given: ConstraintLike) -> None:
        fields = vars(given) if isinstance(given, Constraint) else given
        if not isinstance(fields, Mapping):
            raise ConfigurationError(
                f"A constraint is a Constraint or a dict, not {type(given).__name__}."
            )
        try:
            self.constraint = Constraint(**{str(name): value for name, value in fields.items()})
            self.condition = _check(self.constraint)
        except ValueError as error:
            raise ConfigurationError(f"Constraint {fields.get('id')!r}: {explain(error)}") from None
        self.reads_tool_log = reads_tool_log(self.constraint.when or "")
        self.record = record_of(vars(self.constraint))
        self.key = canonical(self.record)


def _check(constraint: Constraint) -> Any:
    if not constraint.id.strip():
        raise ValueError("id: must not be empty")
    forbids = constraint.forbids
    if forbids is None:
        if constraint.when is not None or constraint.unless_approved:
            raise ValueError("forbids: `when` and `unless_approved` need a tool to apply to")
    elif not forbids or forbids != forbids.strip() or "," in forbids:
        raise ValueError(f"forbids: {forbids!r} must be one tool name or one glob")
    if constraint.when is None:
        return None
    try:
        return compile_condition(constraint.when)
    except ValueError as error:
        raise ValueError(f"when: {error}") from None


def compile_rules(constraints: Iterable[ConstraintLike]) -> list[Rule]:
    if isinstance(constraints, (str, Mapping, Constraint)) or not isinstance(constraints, Iterable):
        raise ConfigurationError("`constraints` takes a list of constraints.")
    given = list(islice(constraints, MAX_CONSTRAINTS + 1))
    _check_count(len(given))
    rules: dict[str, Rule] = {}
    for rule in map(Rule, given):
        if rules.setdefault(rule.constraint.id, rule).key != rule.key:
            raise ConfigurationError(
                f"Two different constraints have the id {rule.constraint.id!r}. Rename one."
            )
    return list(rules.values())


def _check_count(count: int) -> None:
    if count > MAX_CONSTRAINTS:
        raise ValueError(f"A request may have at most {MAX_CONSTRAINTS:,} constraints.")


class _RuleLog:
    """Rules in the order they were added. It only grows, so several sets can share a prefix."""

    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.places: dict[str, int] = {}  # each rule's index in `rules`, by its key
        self._names: dict[str, list[int]] = {}
        self._globs: list[tuple[str, int]] = []
        # By tool: how many globs have been tried, and the indexes of the rules that matched.
        self._matched: dict[str, tuple[int, list[int]]] = {}

    def add(self, rule: Rule) -> None:
        place = self.places[rule.key] = len(self.rules)
        self.rules.append(rule)
        if (forbids := rule.constraint.forbids) is None:
            return
        if is_glob(forbids):
            self._globs.append((forbids, place))
        else:
            self._names.setdefault(forbids, []).append(place)

    def naming(self, tool: str, count: int) -> tuple[Rule, ...]:
        """Return those of the first ``count`` rules whose ``forbids`` covers ``tool``."""
        tried, hits = self._matched.get(tool, (0, []))
        if new := self._globs[tried:]:
            hits = hits + [place for glob, place in new if matches(tool, [glob])]
            if tried or len(self._matched) < _CACHED_TOOLS:
                self._matched[tool] = tried + len(new), hits
        return tuple(self.rules[at] for at in (*self._names.get(tool, ()), *hits) if at < count)


class ConstraintSet:
    """An immutable set of rules. A request's set builds on its guard's, and shares its index."""

    def __init__(
        self,
        rules: Sequence[Rule] = (),
        base: ConstraintSet | None = None,
        before: ConstraintSet | None = None,
    ) -> None:
        """``before`` is the set, on the same ``base``, that ``rules`` are added to."""
        self._base = base
        self._count: int = len(rules) + (before._count if before else 0)  # not counting the base's
        _check_count(self._count + (base._count if base else 0))
        self._log: _RuleLog = before._log_to_extend() if before else _RuleLog()
        self._by_tool: dict[str, tuple[Rule, ...]] = {}
        self.unnamed: set[str] = set()  # tools that `naming` has found no rule for
        older = before or base
        self.reads_tool_log: bool = older is not None and older.reads_tool_log
        # Whether a condition may depend on who makes the call.
        self.reads_agent: bool = older is not None and older.reads_agent
        for rule in rules:
            self._log.add(rule)
            self.reads_tool_log |= rule.reads_tool_log
            self.reads_agent |= bool(_WHO.search(rule.constraint.when or ""))
        self._spare = [self._log]

    def plus(self, rules: Iterable[Rule]) -> ConstraintSet:
        """Add rules. Where IDs clash both apply, so nothing can loosen a request."""
        new = tuple({r.key: r for r in rules if not self._has(r.key)}.values())
        if not new:
            return self
        return ConstraintSet(new, self._base, self) if self._base else ConstraintSet(new, self)

    def naming(self, tool: str) -> tuple[Rule, ...]:
        """Return the rules whose ``forbids`` covers ``tool``."""
        found = self._by_tool.get(tool)
        if found is None:
            found = self._base.naming(tool) if self._base else ()
            found += self._log.naming(tool, self._count)
            if len(self._by_tool) < _CACHED_TOOLS:
                self._by_tool[tool] = found
                if not found:
                    self.unnamed.add(tool)
        return found

    def _has(self, key: str) -> bool:
        own = self._log.places.get(key, self._count) < self._count
        return own or (self._base is not None and self._base._has(key))

    def _log_to_extend(self) -> _RuleLog:
        """Return a log to add rules to: this set's own for the first caller, and then copies.

        Requests with different locks may share a set. Only one thread can win a ``pop``.
        """
        try:
            return self._spare.pop()
        except IndexError:
            return ConstraintSet(self._log.rules[: self._count])._log

    @lazy
    def rules(self) -> tuple[Rule, ...]:
        return (*(self._base.rules if self._base else ()), *self._log.rules[: self._count])

    @lazy
    def keys(self) -> frozenset[str]:
        return frozenset(rule.key for rule in self.rules)

    @lazy
    def carried(self) -> tuple[Rule, ...]:
        """The rules that agents see: all but those being rolled out in observe mode."""
        return tuple(rule for rule in self.rules if rule.constraint.mode == "enforce")

    @lazy
    def digest(self) -> str:
        return digest_of(rule.key for rule in self.carried)

    @lazy
    def rendered(self) -> str:
        return render_constraints([describe(rule.constraint) for rule in self.carried])

    @lazy
    def rendered_apart(self) -> tuple[str, str]:
        """The guard's constraints, and then the request's own, which may quote the user."""
        if self._base is None:
            return self.rendered, ""
        own = [describe(rule.constraint) for rule in self.carried[len(self._base.carried) :]]
        return self._base.rendered, render_constraints(own)


def copies(rules: Iterable[Rule]) -> tuple[Constraint, ...]:
    return tuple(rule.constraint.model_copy() for rule in rules)
