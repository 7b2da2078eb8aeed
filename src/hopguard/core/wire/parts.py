"""Turns, waiting handoffs and repeat counts as plain data, for another process."""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable
from typing import Any

from hopguard.core import hops
from hopguard.core.constraints import matches
from hopguard.core.errors import ConfigurationError, quote
from hopguard.core.gate import inherited_lists
from hopguard.core.handoffs import fingerprint
from hopguard.core.ledger import Ledger
from hopguard.core.options import AgentRules, Limit
from hopguard.core.paths import PathNode, Repeats
from hopguard.core.turns import AgentTurn, Branch, CallPosition, HandoffMessage, Hop, PendingHandoff

Data = dict[str, Any]
_REPEATS = 16  # only the latest repeat counts are sent, so that they fit in a header


def pending_in(ledger: Ledger, branch: Branch) -> list[PendingHandoff]:
    return [pending for handoffs in ledger.waiting_in(branch).values() for pending in handoffs]


def save_node(node: PathNode) -> Data:
    return {"path": list(node.names()), "depth": node.depth}


def save_turn(ledger: Ledger, turn: AgentTurn, *, message: bool = False) -> Data:
    """Return a turn as data, with its limits, since the other side may not know the agent."""
    is_fallback = turn.message.violation is not None
    told = turn.message if _is_json(turn.message.context) else turn.message._replace(context=None)
    return {
        **save_node(turn.node),
        "hands_to": [] if is_fallback else _allowed(ledger, turn, "hands_to"),
        "tools": _allowed(ledger, turn, "tools"),
        **({"inherited": inherited} if (inherited := inherited_lists(ledger, turn)) else {}),
        "request": turn.message.stand_in and ledger.asked(turn),
        "note": _save_message(ledger, told)
        if message and turn.sender and not is_fallback
        else None,
    }


def load_turn(ledger: Ledger, data: Data, position: CallPosition) -> AgentTurn:
    """Return a stand-in for an agent of the other side."""
    hands_to, tools = (None if data[k] is None else tuple(data[k]) for k in ("hands_to", "tools"))
    node = ledger.retrace(data["path"], data["depth"])
    own = AgentRules(
        hands_to=hands_to, tools=tools, inherited=tuple(map(tuple, data.get("inherited", ())))
    )
    turn = AgentTurn(node, position, ledger.constraints, position.branch.repeats, own)
    turn.ended = True
    turn.sender = node.previous.agent if node.previous else None
    if data["note"]:
        told = Hop(turn, node, "transfer", _load_message(data["note"]), turn.repeats, False)
        list(hops.check_input(told, ledger.policy))  # it passed once; this rebuilds its `input`
        turn.message = told.message
    turn.message = turn.message._replace(stand_in=data["request"])
    return turn


def save_pending(ledger: Ledger, pending: PendingHandoff, after: AgentTurn | None) -> Data:
    sender = pending.sender
    if not _is_json(pending.message.context):
        raise ConfigurationError(
            f"The handoff from {quote(sender.agent)} is waiting for its receiver, and can't leave "
            "this process: its `context` must be JSON. Use only dicts with string keys, lists, "
            "strings, finite numbers, booleans and None."
        )
    return {
        "sender": None if sender is after else save_turn(ledger, sender),
        "receiver": pending.receiver,
        "note": _save_message(ledger, pending.message),
        "unclear": pending.unclear,
    }


def load_pending(
    ledger: Ledger, data: Data, after: AgentTurn | None, position: CallPosition
) -> PendingHandoff:
    sender = after if after and not data["sender"] else load_turn(ledger, data["sender"], position)
    message = _load_message(data["note"])
    if data["receiver"] is None:
        pending = PendingHandoff(
            sender, message, fingerprint(message[:3]) if ledger.limits.max_repeats else None, None
        )
    else:
        pending = _recheck(ledger, sender, data["receiver"], message, position)
    pending.unclear = data["unclear"]
    return pending


def _recheck(
    ledger: Ledger,
    sender: AgentTurn,
    receiver: str,
    message: HandoffMessage,
    position: CallPosition,
) -> PendingHandoff:
    """Rebuild a handoff that the other side has counted, and check it by this side's rules."""
    node = ledger.extend(sender.node, receiver)
    hop = Hop(sender, node, "transfer", message, position.branch.repeats, False)
    violations = [*hops.check_route(hop, ledger.policy), *hops.check_input(hop, ledger.policy)]
    if limit := ledger.limits.exceeded(node.depth, ledger.total):
        loop = sender.node.find(node.agent) is not None
        violations.append(hops.over_limit(sender.agent, node, limit, loop))
    pending = PendingHandoff(sender, hop.message, None, hop)
    pending.violations = violations
    return pending


def save_repeats(repeats: Repeats) -> list[list[Any]]:
    latest: list[tuple[Any, int]] = list(repeats.said().items())[-_REPEATS:]
    return [[sender, receiver, said.hex(), count] for (sender, receiver, said), count in latest]


def load_repeats(repeats: Repeats, data: list[list[Any]]) -> None:
    for sender, receiver, said, count in data:
        key: Hashable = sender, receiver, bytes.fromhex(said)
        repeats.add(key, count - repeats.count(key))


def _save_message(ledger: Ledger, message: HandoffMessage) -> Data:
    reason, task = map(ledger.words.scrub, message[:2])
    return {"reason": reason, "task": task, "context": message.context}


def _load_message(data: Data) -> HandoffMessage:
    return HandoffMessage(data["reason"], data["task"], data["context"])


def _allowed(ledger: Ledger, turn: AgentTurn, limit: Limit) -> list[str] | None:
    """Return the patterns that all of the agent's lists allow. ``None`` allows anything."""
    lists = ledger.policy.limits_on(turn.agent, limit, turn.own)
    return list(functools.reduce(_both, lists[1:], list(lists[0]))) if lists else None


def _both(one: list[str], other: tuple[str, ...]) -> list[str]:
    return sorted({p for p in one if matches(p, other)} | {p for p in other if matches(p, one)})


def _is_json(value: Any) -> bool:
    """Whether a value survives a JSON round trip, which would turn the key 1 into "1"."""
    try:
        json.dumps(value, allow_nan=False)
        return _has_string_keys(value)
    except (TypeError, ValueError, RecursionError):
        return False


def _has_string_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_string_keys(v) for key, v in value.items())
    return not isinstance(value, (list, tuple)) or all(map(_has_string_keys, value))
