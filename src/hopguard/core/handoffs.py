"""Reading a returned handoff, and picking the pending one that a starting agent takes."""

from __future__ import annotations

import copy
import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

from hopguard.core.errors import ConfigurationError
from hopguard.core.formats.base import field
from hopguard.core.records import Handoff
from hopguard.core.turns import AgentStart, Branch, CallPosition, PendingHandoff, Waiting
from hopguard.core.verbatim import find

_FIELDS = tuple(Handoff.__dataclass_fields__)


def as_handoff(value: Any) -> Handoff | None:
    """Read a handoff from the app's own object or mapping."""
    if value is None or isinstance(value, Handoff):
        return value
    has = value.__contains__ if isinstance(value, Mapping) else lambda name: hasattr(value, name)
    if not any(map(has, _FIELDS)):
        if not value:
            return None
        raise ConfigurationError(
            f"`handoff` returned a {type(value).__name__} with none of the fields "
            f"{', '.join(_FIELDS)}. Return None, or build one: Handoff(receiver=...)."
        )
    return Handoff(**{name: field(value, name) for name in _FIELDS})


def as_name(value: Any) -> str:
    if type(value) is str:
        return value
    if callable(value):
        raise ConfigurationError("Give a receiver by its name, and not as a function.")
    return as_name(value.value) if isinstance(value, Enum) else str(value)


def copy_containers(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copy dicts, lists, sets and tuples at any depth, and share everything else."""
    if not isinstance(value, (dict, list, tuple, set, deque, bytearray)):
        return value
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, tuple):
        if type(value) is not tuple and not hasattr(value, "_make"):
            return value
        items = [copy_containers(item, memo) for item in value]
        return memo.setdefault(id(value), getattr(value, "_make", tuple)(items))
    made = memo[id(value)] = copy.copy(value)
    if isinstance(value, (dict, list, deque)):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (copied := copy_containers(item, memo)) is not item:
                made[key] = copied  # type: ignore[index]
    return made


def fingerprint(said: Any) -> bytes | None:
    """Hash what a sender says. ``None`` if it isn't plain data, and so can't be compared."""
    try:
        return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).digest()
    except (TypeError, ValueError, RecursionError):
        return None


def choose(
    waiting: Waiting, agent: str, position: CallPosition, start: AgentStart
) -> PendingHandoff | None:
    """Pick the handoff that ``agent`` takes."""
    handoffs = waiting.get(agent, [])
    if None in waiting:
        handoffs = handoffs + waiting[None]
    elif len(handoffs) == 1 and handoffs[0].sender.position.branch is position.branch:
        return handoffs[0]  # as in any plain loop
    if position.explicit:
        return next((pending for pending in handoffs if pending.sender is position.tip.turn), None)
    texts: Sequence[str] | None = None
    if own := [
        pending for pending in handoffs if pending.sender.position.branch is position.branch
    ]:
        handoffs = own
    elif handoffs:
        texts, above = start.told(), {id(b): up for up, b in enumerate(_lineage(position.branch))}
        handoffs = [pending for pending in handoffs if not _spoken_for(pending, above, texts)]
        handoffs = _best(handoffs, lambda pending: _distance(pending.sender.position.branch, above))
    if len(handoffs) > 1:
        texts = start.told() if texts is None else texts
        exact = [
            pending
            for pending in handoffs
            if pending.message.task in texts and pending.message.task
        ]
        handoffs = (
            exact
            or [pending for pending in handoffs if _holds(pending.message.task, texts)]
            or handoffs
        )
    if len(handoffs) > 1:
        first = _content(handoffs[0])
        if first is None or any(_content(pending) != first for pending in handoffs[1:]):
            for pending in handoffs:
                pending.unclear = True
    return handoffs[0] if handoffs else None


def _spoken_for(pending: PendingHandoff, above: dict[int, int], texts: Sequence[str]) -> bool:
    """Whether it is for another task than this call's, on a branch that may yet follow it."""
    branch, task = pending.sender.position.branch, pending.message.task
    if id(branch) in above or branch.work is None or branch.work.done():
        return False
    return bool(task) and any(texts) and not _holds(task, texts)


def _content(pending: PendingHandoff) -> bytes | None:
    pending.content = pending.content or fingerprint([pending.sender.agent, *pending.message[:3]])
    return pending.content


def _best(
    handoffs: list[PendingHandoff], rank: Callable[[PendingHandoff], Any]
) -> list[PendingHandoff]:
    ranks = [rank(pending) for pending in handoffs]
    least = min(ranks, default=None)
    return [pending for pending, found in zip(handoffs, ranks, strict=True) if found == least]


def _lineage(branch: Branch | None) -> list[Branch]:
    found = []
    while branch is not None:
        found.append(branch)
        branch = branch.parent
    return found


def _distance(branch: Branch, above: dict[int, int]) -> tuple[int, int]:
    """Count the forks up from the receiver to a common branch, then down to the sender."""
    for down, ancestor in enumerate(_lineage(branch)):
        if id(ancestor) in above:
            return above[id(ancestor)], down
    return len(above), 0


def _holds(task: str, texts: Sequence[str]) -> bool:
    return bool(task) and any(task in text and find(task, text) >= 0 for text in texts)
