"""Mending what a history filter leaves, so that a provider accepts it if it accepted the whole."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from hopguard.core.formats.base import ChatMessage, MessageFormat
from hopguard.core.messages import LEFT_OUT, read_all


def mend(original: Sequence[Any], filtered: Sequence[Any], format: MessageFormat) -> list[Any]:
    """Repair only what the filter broke. The start of the list waits for the restored words."""
    was = read_all(original, format)
    items = keep_pairs(filtered, format, {call for message in was for call in message.results})
    return _in_turn(was, keep_reasoning(original, items, format), format)


def keep_pairs(items: Sequence[Any], format: MessageFormat, answered: set[Any]) -> list[Any]:
    """Drop each result whose call is gone, and each ``answered`` call whose result is."""
    pairs = list(zip(items, read_all(items, format), strict=True))
    lost = answered.difference(call for _, message in pairs for call in message.results)
    while True:
        called: set[Any] = set()
        kept, size = [], sum(len(message.calls) + len(message.results) for _, message in pairs)
        for item, message in pairs:
            if called.issuperset(message.results) and lost.isdisjoint(message.calls):
                called.update(message.calls)
                kept.append((item, message))
                continue
            lost.update(called.intersection(message.results))  # other calls, answered here too
            if message.text and (said := format.of(item).without_tools(item)) is not None:
                kept.append((said, message._replace(calls=(), results=())))
        pairs = kept
        if size == sum(len(message.calls) + len(message.results) for _, message in pairs):
            return [item for item, _ in pairs]


def keep_reasoning(
    original: Sequence[Any], items: Sequence[Any], format: MessageFormat
) -> list[Any]:
    """A reasoning item stays only beside what followed it, which otherwise gives up its ID."""
    was = read_all(original, format)
    beside = {(id(one), id(other)) for one, other in pairwise([*items, None])}
    present = set(map(id, items))
    parted: set[int] = set()
    for index in reversed(range(len(was))):
        if was[index].kind == "reasoning":
            follower = id(original[index + 1] if index + 1 < len(was) else None)
            if (id(original[index]), follower) not in beside or follower in parted:
                parted.add(id(original[index]))
    changed, unlinking = {}, False
    for item, message in zip(original, was, strict=True):
        if message.kind == "reasoning":
            unlinking = id(item) in parted
        elif (unlinking := unlinking and message.role == "assistant") and id(item) in present:
            changed[id(item)] = format.of(item).without_reasoning(item)
    return [changed.get(id(item), item) for item in items if id(item) not in parted]


def _in_turn(was: Sequence[ChatMessage], items: list[Any], format: MessageFormat) -> list[Any]:
    """Keep the roles alternating if they did, and the assistant from having the last word."""
    doubled = {one.role for one, other in pairwise(was) if _same_speaker(one, other)}
    mended: list[Any] = []
    last: ChatMessage | None = None
    for item, message in zip(items, read_all(items, format), strict=True):
        if last and _same_speaker(last, message) and message.role not in doubled:
            if message.role == "user":
                parts = format.of(item).parts(item)
                mended[-1] = _richer(mended[-1], item, format).with_added(
                    mended[-1], parts, front=False
                )
                continue
            mended.append(format.user(LEFT_OUT, item))
        mended.append(item)
        last = message
    if last and _answers(last) and was and not _answers(was[-1]):
        mended.append(format.user(LEFT_OUT, mended[-1]))
    return mended


def _richer(one: Any, other: Any, format: MessageFormat) -> MessageFormat:
    """A message of plain text doesn't show which format its parts would be in."""
    plain = all(isinstance(part, str) for part in format.of(one).parts(one))
    return format.of(other if plain and type(one) is type(other) else one)


def _same_speaker(one: ChatMessage, other: ChatMessage) -> bool:
    if one.role != other.role or other.kind == "item":
        return False
    return _answers(one) or (one.role == "user" and not other.results)


def _answers(message: ChatMessage) -> bool:
    spoke = message.kind in ("message", "compaction") and not message.calls
    return message.role == "assistant" and spoke
