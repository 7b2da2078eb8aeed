"""Turns, waiting handoffs and repeat counts as plain data, for another process."""

from __future__ import annotations

import json
from collections.abc import Hashable
from typing import Any

from hopguard.core import hops
from hopguard.core.constraints import matches
from hopguard.core.errors import ConfigurationError, quote
from hopguard.core.ledger import Ledger
from hopguard.core.offers import fingerprint
from hopguard.core.paths import Repeats, Step
from hopguard.core.policy import AgentRules
from hopguard.core.turns import Branch, Hop, Note, Offer, Place, Turn

Data = dict[str, Any]
Patterns = tuple[str, ...] | None
_REPEATS = 16  # the latest things said, so that they fit in a header


def offers_in(ledger: Ledger, branch: Branch) -> list[Offer]:
    return [offer for offers in ledger.waiting_in(branch).values() for offer in offers]


def save_step(step: Step) -> Data:
    return {"path": list(step.names()), "depth": step.depth}


def save_turn(ledger: Ledger, turn: Turn, *, note: bool = False) -> Data:
    """Its limits go along, since the other side may know nothing of this agent."""
    declared = ledger.policy.rules(turn.agent)
    is_fallback = turn.note.violation is not None
    told = turn.note if _is_json(turn.note.context) else turn.note._replace(context=None)
    return {
        **save_step(turn.step),
        "hands_to": [] if is_fallback else _both(declared.hands_to, turn.own.hands_to),
        "tools": _both(declared.tools, turn.own.tools),
        "request": turn.note.request,
        "note": _save_note(told) if note and turn.sender and not is_fallback else None,
    }


def load_turn(ledger: Ledger, data: Data, place: Place) -> Turn:
    """Return a stand-in for an agent of the other side."""
    hands_to, tools = (None if data[k] is None else tuple(data[k]) for k in ("hands_to", "tools"))
    step = ledger.retrace(data["path"], data["depth"])
    own = AgentRules(hands_to=hands_to, tools=tools)
    turn = Turn(step, place, ledger.block, place.branch.repeats, own)
    turn.ended = True
    turn.sender = step.previous.agent if step.previous else None
    if data["note"]:
        told = Hop(turn, step, "transfer", _load_note(data["note"]), turn.repeats, False)
        list(hops.check_input(told, ledger.policy))  # it passed once; this rebuilds its `input`
        turn.note = told.note
    turn.note = turn.note._replace(request=data["request"])
    return turn


def save_offer(ledger: Ledger, offer: Offer, after: Turn | None) -> Data:
    sender = offer.sender
    if not _is_json(offer.note.context):
        raise ConfigurationError(
            f"The handoff from {quote(sender.agent)} is waiting for its receiver, and can't leave "
            "this process: its `context` must be JSON. Use only dicts with string keys, lists, "
            "strings, finite numbers, booleans and None."
        )
    return {
        "sender": None if sender is after else save_turn(ledger, sender),
        "receiver": offer.hop and offer.hop.step.agent,
        "note": _save_note(offer.note),
        "unclear": offer.unclear,
    }


def load_offer(ledger: Ledger, data: Data, after: Turn | None, place: Place) -> Offer:
    sender = after if after and not data["sender"] else load_turn(ledger, data["sender"], place)
    note = _load_note(data["note"])
    if data["receiver"] is None:
        offer = Offer(sender, note, fingerprint(note[:3]) if ledger.max_repeats else None, None)
    else:
        offer = _recheck(ledger, sender, data["receiver"], note, place)
    offer.unclear = data["unclear"]
    return offer


def _recheck(ledger: Ledger, sender: Turn, receiver: str, note: Note, place: Place) -> Offer:
    """A handoff that names its receiver has been counted, but not checked by this side's rules."""
    step = ledger.extend(sender.step, receiver)
    hop = Hop(sender, step, "transfer", note, place.branch.repeats, False)
    faults = [*hops.check_route(hop, ledger.policy), *hops.check_input(hop, ledger.policy)]
    too_far = step.depth > ledger.max_hops
    if too_far or ledger.total > ledger.max_total_hops:
        limit = "max_hops" if too_far else "max_total_hops"
        loop = sender.step.find(step.agent) is not None
        faults.append(hops.over_limit(sender.agent, step, limit, getattr(ledger, limit), loop))
    offer = Offer(sender, hop.note, None, hop)
    offer.faults = faults
    return offer


def save_repeats(repeats: Repeats) -> list[list[Any]]:
    latest: list[tuple[Any, int]] = list(repeats.said().items())[-_REPEATS:]
    return [[sender, receiver, said.hex(), count] for (sender, receiver, said), count in latest]


def load_repeats(repeats: Repeats, data: list[list[Any]]) -> None:
    for sender, receiver, said, count in data:
        key: Hashable = sender, receiver, bytes.fromhex(said)
        repeats.add(key, count - repeats.count(key))


def _save_note(note: Note) -> Data:
    return {"reason": note.reason, "task": note.task, "context": note.context}


def _load_note(data: Data) -> Note:
    return Note(data["reason"], data["task"], data["context"])


def _both(one: Patterns, other: Patterns) -> list[str] | None:
    """Return the patterns that two lists both allow. ``None`` allows anything."""
    if one is None or other is None:
        only = other if one is None else one
        return None if only is None else list(only)
    return sorted({p for p in one if matches(p, other)} | {p for p in other if matches(p, one)})


def _is_json(value: Any) -> bool:
    """Whether it would come back the same. JSON would quietly turn the key 1 into "1"."""
    try:
        json.dumps(value, allow_nan=False)
        return _has_string_keys(value)
    except (TypeError, ValueError, RecursionError):
        return False


def _has_string_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_string_keys(v) for key, v in value.items())
    return not isinstance(value, (list, tuple)) or all(map(_has_string_keys, value))
