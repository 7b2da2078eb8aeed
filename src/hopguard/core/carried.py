"""Checks on the copies that an agent carries: the request, the constraints and their IDs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hopguard.core.constraints import ConstraintSet, canonical, digest_of, record_of
from hopguard.core.errors import (
    ConstraintAltered,
    ConstraintDropped,
    RequestAltered,
    Violation,
    quote,
)
from hopguard.core.verbatim import locate
from hopguard.core.words import UserWords

_FIX = "Pass on hopguard.current().constraints unchanged, or leave `constraints` out."


def check_request(
    carried: object, words: UserWords, stand_in: str, who: str
) -> Iterator[Violation]:
    if carried is not None and not words.is_request(carried, stand_in):
        yield RequestAltered(
            f"{who} carries a `request` that differs from the user's words. Pass on "
            "hopguard.current().request unchanged, and put a narrower job in `task`."
        )


def check_constraints(
    carried: Any, given: ConstraintSet, now: ConstraintSet, who: str
) -> Iterator[Violation]:
    """Check the constraints that a handoff carries against those its sender was ``given``."""
    if carried is None:
        return
    if isinstance(carried, (str, bytes, Mapping)) or not isinstance(carried, Iterable):
        yield ConstraintAltered(f"{who} carries `constraints` that are not a list. {_FIX}")
        return
    # A faithful copy of a rule that the sender was not given, such as one added since, is no edit.
    spare = set(now.keys).difference(rule.key for rule in given.carried)
    records = []
    for record, key in map(_read, carried):
        if key in spare:
            spare.remove(key)
        else:
            records.append((record, key))
    if digest_of(key for _, key in records) == given.digest:
        return
    held = {record["id"] for record, _ in records if isinstance(record.get("id"), str)}
    if dropped := [id_ for id_ in _ids(given) if id_ not in held]:
        yield ConstraintDropped(
            f"{who} dropped constraint {', '.join(dropped)}. {_FIX}", constraint_ids=dropped
        )
    else:
        ids, change = _difference(records, given)
        yield ConstraintAltered(
            f"{who} carries constraints whose SHA-256 differs from the ledger's: {change}. {_FIX}",
            constraint_ids=ids,
        )


def check_echo(answer: Any, given: ConstraintSet, agent: str) -> Iterator[Violation]:
    """Check the IDs that an agent says bind it: a collection of them, or a text naming them."""
    if isinstance(answer, str):
        ids = _ids(given)
        dropped = [id_ for id_, at in zip(ids, locate(ids, answer), strict=True) if at < 0]
    else:
        held = set(map(str, answer)) if isinstance(answer, Iterable) else set()
        dropped = [id_ for id_ in _ids(given) if id_ not in held]
    if dropped:
        yield ConstraintDropped(
            f"{quote(agent)} did not echo constraint {', '.join(dropped)}, so it may not start. "
            "Check that its `echo` is shown the whole of package.brief().",
            constraint_ids=dropped,
        )


def _ids(constraints: ConstraintSet) -> list[str]:
    return list(dict.fromkeys(rule.constraint.id for rule in constraints.carried))


def _read(item: Any) -> tuple[dict[str, Any], str]:
    record = record_of(item if isinstance(item, Mapping) else getattr(item, "__dict__", {}))
    try:
        return record, canonical(record)
    except (TypeError, ValueError, RecursionError):
        return record, "malformed"


def _difference(
    records: list[tuple[dict[str, Any], str]], given: ConstraintSet
) -> tuple[list[str], str]:
    owed = Counter(rule.key for rule in given.carried)
    for record, key in records:
        owed[key] -= 1
        if owed[key] >= 0:
            continue
        id_ = record.get("id")
        original = next((r for r in given.carried if r.constraint.id == id_), None)
        if not isinstance(id_, str):
            return [], "a record is malformed: it has no `id`"
        if original is None:
            return [], f"{quote(id_)} was added"
        if key in given.keys:
            return [id_], f"{id_} is duplicated"
        was = original.record
        fields = sorted(
            n for n in {*was, *record} if repr(was.get(n, ...)) != repr(record.get(n, ...))
        )
        return [id_], f"{id_} has a changed {', '.join(map(quote, fields))}"
    lost = next(rule.constraint.id for rule in given.carried if owed[rule.key] > 0)
    return [lost], f"one of the constraints called {lost} is gone"
