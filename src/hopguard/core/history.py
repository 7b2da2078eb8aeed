"""Repairing a filtered history, so that a provider accepts it if it accepted the original."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from hopguard.core.formats.base import ChatMessage, MessageFormat, field
from hopguard.core.messages import LEFT_OUT, read_all


def mend(original: Sequence[Any], filtered: Sequence[Any], format: MessageFormat) -> list[Any]:
    """Repair only what the filter broke.

    The start of the list is left to `Draft.mend_start`, which runs after the words are restored.
    """
    was = read_all(original, format)
    answered = {call for message in was for call in message.results}
    waits = bool(was and filtered and was[-1].calls and filtered[-1] == original[-1])
    chat = read_all(filtered, format)
    unpaired = _unpaired(chat, answered, _reused(was, answered), waits=waits)
    items = keep_reasoning(original, _without(unpaired, filtered, chat, format), format)
    return _in_turn(was, items, format)


def keep_pairs(items: Sequence[Any], format: MessageFormat, answered: set[Any]) -> list[Any]:
    """Drop each result whose call is gone, and each ``answered`` call whose result is."""
    chat = read_all(items, format)
    return _without(_unpaired(chat, answered, set(), waits=False), items, chat, format)


def _reused(was: Sequence[ChatMessage], answered: set[Any]) -> set[Any]:
    """Return the IDs that several calls share, so that results must be matched by position.

    For example, a Gemini call may have only its tool's name as an ID.
    """
    uses = Counter(call for message in was for call in set(message.calls))
    reused = {call for call, count in uses.items() if count > 1}
    return set() if not reused or _unpaired(was, answered, reused, waits=True) else reused


def _unpaired(
    chat: Sequence[ChatMessage], answered: set[Any], reused: set[Any], *, waits: bool
) -> set[int]:
    """Return the indexes of messages with an unmatched call or result, and of those tied to them.

    A ``reused`` ID needs one result for each call, straight after the call. ``waits`` means that
    the results for the last message are still to come.
    """
    callers: dict[Any, list[int]] = {}
    tied: dict[int, list[int]] = {}
    results: Counter[tuple[int, Any]] = Counter()
    broken, before = [], -1  # the last message that held no result
    for index, message in enumerate(chat):
        for call in message.results:
            found = [at for at in callers.get(call, ()) if at == before or call not in reused]
            if not found:
                broken.append(index)
            for at in found:
                results[at, call] += 1
                tied.setdefault(at, []).append(index)
                tied.setdefault(index, []).append(at)
        for call in set(message.calls):
            if callers.get(call, [-2])[-1] == index - 1:
                callers[call].append(index)
            else:
                callers[call] = [index]
        before = before if message.results else index
    for index, message in enumerate(chat[:-1] if waits else chat):
        for call, count in Counter(message.calls).items() if message.calls else ():
            got = results[index, call]
            if call in answered and (got != count if call in reused else not got):
                broken.append(index)
    unpaired = set()
    while broken:
        unpaired.add(index := broken.pop())
        broken += tied.pop(index, ())
    return unpaired


def _without(
    unpaired: set[int], items: Sequence[Any], chat: Sequence[ChatMessage], format: MessageFormat
) -> list[Any]:
    kept = []
    for index, (item, message) in enumerate(zip(items, chat, strict=True)):
        if index not in unpaired:
            kept.append(item)
        elif message.text and (said := format.of(item).without_tools(item)) is not None:
            kept.append(said)
    return kept


def keep_reasoning(
    original: Sequence[Any], items: Sequence[Any], format: MessageFormat
) -> list[Any]:
    """Keep a reasoning item only if the item that originally followed it still does.

    If the reasoning is dropped, the assistant's items that followed it lose their IDs, or are
    dropped too if they need one.
    """
    was = read_all(original, format)
    if all(message.kind != "reasoning" for message in was):
        return list(items)
    origins, chat = _origins(original, items), read_all(items, format)
    beside = set(pairwise([*origins, len(was)]))
    whole: set[int] = set()  # the reasoning that stays
    for index in reversed(range(len(was))):
        if was[index].kind == "reasoning" and (index, index + 1) in beside:
            leads_on = index + 1 < len(was) and was[index + 1].kind == "reasoning"
            whole.update([index] if not leads_on or index + 1 in whole else [])
    unlinked, unlinking = set(), False
    for index, message in enumerate(was):
        if message.kind == "reasoning":
            unlinking = index not in whole
        elif (
            unlinking := unlinking and message.role == "assistant" and message.kind != "compaction"
        ):
            unlinked.add(index)
    kept, calls_went = [], False
    for item, message, index in zip(items, chat, origins, strict=True):
        if index not in unlinked:
            kept += [item] if message.kind != "reasoning" or index in whole else []
        elif (alone := format.of(item).without_reasoning(item)) is not None:
            kept.append(alone)
        else:
            calls_went = calls_went or bool(message.calls)
    return keep_pairs(kept, format, set()) if calls_went else kept


def _origins(original: Sequence[Any], items: Sequence[Any]) -> list[int]:
    """Return each item's index in ``original``, or -2. A copy is matched by its ID, if unique."""
    places = {id(item): index for index, item in enumerate(original)}
    named: dict[str, int] = {}
    for index, item in enumerate(original):
        if isinstance(name := field(item, "id"), str):
            named[name] = -2 if name in named else index
    return [places.get(id(item), named.get(str(field(item, "id")), -2)) for item in items]


def _in_turn(was: Sequence[ChatMessage], items: list[Any], format: MessageFormat) -> list[Any]:
    """Keep the roles alternating if they did, and the assistant from having the last word."""
    doubled = {one.role for one, other in pairwise(was) if _same_speaker(one, other)}
    runs: list[list[Any]] = []  # each becomes one message
    last: ChatMessage | None = None
    for item, message in zip(items, read_all(items, format), strict=True):
        if last and _same_speaker(last, message) and message.role not in doubled:
            if message.role == "user":
                runs[-1].append(item)
                continue
            runs.append([format.user(LEFT_OUT, item)])
        runs.append([item])
        last = message
    if last and was and _has_last_word(last, was[-1]):
        runs.append([format.user(LEFT_OUT, items[-1])])
    return [_joined(run, format) for run in runs]


def _joined(run: list[Any], format: MessageFormat) -> Any:
    """Merge the messages of ``run`` into one.

    The format comes from a message with structured parts, if any, since plain text doesn't show it.
    """
    first, *rest = run
    if not rest:
        return first
    alike = (item for item in run if type(item) is type(first))
    rich = (i for i in alike if not all(isinstance(p, str) for p in format.of(i).parts(i)))
    parts = [part for item in rest for part in format.of(item).parts(item)]
    return format.of(next(rich, first)).with_added(first, parts, front=False)


def _has_last_word(last: ChatMessage, was_last: ChatMessage) -> bool:
    if last.role == "assistant" and last.kind == "item" and not last.calls:
        return was_last.role != "assistant"
    return _answers(last) and not _answers(was_last)


def _same_speaker(one: ChatMessage, other: ChatMessage) -> bool:
    if one.role != other.role or other.kind == "item":
        return False
    return _answers(one) or (one.role == "user" and not other.results)


def _answers(message: ChatMessage) -> bool:
    spoke = message.kind in ("message", "compaction") and not message.calls
    return message.role == "assistant" and spoke
