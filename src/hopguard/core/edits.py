"""Detecting when the app has edited a user's message, rather than put a summary or task there."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import islice

from hopguard.core.formats.base import ChatMessage
from hopguard.core.words import UserTurn, UserWords

# These patterns are kept as strings until first used, because compiling them takes 5 ms.
# What redactors leave behind: [EMAIL], <PHONE_NUMBER>, <ssn_hash:1f2e>, **** ****, XXXX or ████.
_MASK = (
    r"[\[<{]{1,2}(?:[A-Z][A-Z0-9_ :-]{1,60}|(?i:[\w :-]{0,30}(?:redact|mask|hash)[\w :-]{0,70}))"
    r"[\]>}]{1,2}|\[[a-z_ ]{2,20}\]|[*Xx#•█]{3,}(?:[ -][*Xx#•█]{2,})*[ -]?|REDACTED"
)
# Chinese and Japanese put no space between words, so each character counts as one.
_WORD = r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+"
_PRIVATE = r"\d{3}|\w@\w"
_TOKEN = r"\d[\d -]*\d|\w[\w@.+-]*\w|\s+|."
# A masked copy is looked for in the newest user messages: one for each turn, plus this many.
_NEAR_THE_END = 8


def notice(
    words: UserWords, turns: Sequence[UserTurn], newest_first: Iterable[ChatMessage]
) -> None:
    """Record the app's edits of ``turns``: a message with the same ID, or a masked copy.

    The older part of the chat is read only if one of the turns isn't near its end.
    """
    users = (message for message in newest_first if message.is_users)
    said = list(islice(users, len(turns) + _NEAR_THE_END))
    masked = [message.text for message in said if re.search(_MASK, message.text)]
    if not _has_all(said, turns):
        said += users
    by_id = {message.id: message.text for message in reversed(said) if message.id is not None}
    by_text = {message.text: message for message in reversed(said)}
    for turn in reversed(turns):
        if turn.id in by_id:
            if not holds(by_id[turn.id], turn):
                words.edit(turn, by_id[turn.id])
        elif whole := next((by_text[form] for form in turn.forms if form in by_text), None):
            turn.id = whole.id if turn.id is None else turn.id
        elif copy := next((text for text in masked if _is_masked(text, turn.text)), None):
            words.edit(turn, copy)


def _has_all(said: Sequence[ChatMessage], turns: Sequence[UserTurn]) -> bool:
    ids, texts = {message.id for message in said}, {message.text for message in said}
    return all(not texts.isdisjoint(t.forms) if t.id is None else t.id in ids for t in turns)


def compare(
    words: UserWords,
    turns: Sequence[UserTurn],
    before: Sequence[ChatMessage],
    after: Sequence[ChatMessage],
    *,
    may_summarise: bool,
) -> None:
    """Record which turns the app's hook edited, matching ``before`` and ``after`` by position.

    If the hook ``may_summarise``, a close paraphrase counts as an edit only if it hides something.
    """
    was = {message.text: index for index, message in enumerate(before) if message.is_users}
    unchanged = {message.text for message in after if message.is_users} & was.keys()
    for turn in turns:
        index = next((was[form] for form in turn.forms if form in was), None)
        if index is None:  # a framework may quote it in a task: "[Handoff from triage] ..."
            changed = (i for text, i in was.items() if text not in unchanged and holds(text, turn))
            index = max(changed, default=None)
        if index is None or before[index].text in unchanged:
            continue
        for whole in (message.text for message in _counterparts(before, after, index)):
            if whole in unchanged or holds(whole, turn):
                continue
            text = _in_place_of(turn, before[index].text, whole)
            if not _resembles(text, turn.text):
                continue
            if not may_summarise or _hides_something(text, turn.text):
                words.edit(turn, text)
                break


def mask_alike(words: UserWords, turn: UserTurn, old: str, new: str) -> None:
    """Hide in ``turn`` the numbers and addresses that a hook hid in a task.

    ``old`` is the task before the hook ran, and ``new`` is the task after.
    """
    was, now, text = re.findall(_TOKEN, old), re.findall(_TOKEN, new), turn.text
    gone = set(was).difference(now).intersection(re.findall(_TOKEN, text))
    if not any(re.search(_PRIVATE, token) for token in gone):
        return
    for kind, a, b, c, d in SequenceMatcher(None, was, now).get_opcodes():
        hidden = "".join(was[a:b]).strip()
        if kind in ("replace", "delete") and re.search(_PRIVATE, hidden) and _looks_private(hidden):
            text = text.replace(hidden, "".join(now[c:d]).strip())
    if text != turn.text:
        words.edit(turn, text)


def holds(text: str, turn: UserTurn) -> bool:
    return any(form in text for form in turn.forms)


def _in_place_of(turn: UserTurn, old: str, new: str) -> str:
    """Return the part of ``new`` that stands where ``old`` has the turn."""
    if old in turn.forms:
        return new
    head, form, tail = old.partition(next(form for form in turn.forms if form in old))
    if new.startswith(head) and new.endswith(tail):
        return new[len(head) : len(new) - len(tail)]
    start, end = len(head.split()), len((head + form).split())
    found = list(re.finditer(r"\S+", new))
    matcher = SequenceMatcher(None, old.split(), [word[0] for word in found])
    kept: list[re.Match[str]] = []
    for kind, a, b, c, d in matcher.get_opcodes():
        if a < end and b > start:
            same = kind == "equal"
            kept += found[c + max(start - a, 0) : d - max(b - end, 0)] if same else found[c:d]
    return new[kept[0].start() : kept[-1].end()] if kept else ""


def _resembles(text: str, original: str) -> bool:
    """Whether ``text`` looks like an edit of ``original``: most of its words come from there.

    A summary, by contrast, has words of its own.
    """
    kept = set(re.findall(_WORD, re.sub(_MASK, " ", text).lower()))
    if not kept:
        return bool(re.search(_MASK, text))
    if 2 * len(kept.intersection(re.findall(_WORD, original.lower()))) > len(kept):
        return True
    # A mask may be a whole phrase: "Card 4111 1111?" becomes "Card (we have hidden this number)?".
    old, new = original.split(), text.split()
    start = _shared_start(old, new)
    end = _shared_start(old[start:][::-1], new[start:][::-1])
    gone = " ".join(old[start : len(old) - end])
    return bool(start + end and re.search(_PRIVATE, gone)) and _looks_private(gone)


def _shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _hides_something(text: str, original: str) -> bool:
    gone = (token for token in original.split() if token.strip(".,!?") not in text)
    return bool(re.search(_MASK, text)) or any(re.search(_PRIVATE, token) for token in gone)


def _counterparts(
    before: Sequence[ChatMessage], after: Sequence[ChatMessage], index: int
) -> list[ChatMessage]:
    """Return the messages of ``after`` that may be the hook's version of ``before[index]``.

    The position is counted first from the end, in case the hook also trimmed the list, and then
    from the start.
    """
    old, new = ([message.role for message in chat] for chat in (before, after))
    from_end = index + len(after) - len(before)
    found = [after[from_end]] if from_end >= 0 and old[index:] == new[from_end:] else []
    return [*found, after[index]] if old[: index + 1] == new[: index + 1] else found


def _is_masked(text: str, original: str) -> bool:
    """Whether ``text`` is exactly ``original``, except for masks over what looks private."""
    original = original.strip()
    first, *rest = pieces = re.split(_MASK, text.strip())
    if not "".join(pieces).strip() or not original.startswith(first):
        return False
    cursor = len(first)
    for number, piece in enumerate(rest, 1):
        if number == len(rest):
            at = len(original) - len(piece) if original.endswith(piece) else -1
        else:
            at = original.find(piece, cursor + 1)
        if at <= cursor or not _looks_private(original[cursor:at]):
            return False
        cursor = at + len(piece)
    return True


def _looks_private(hidden: str) -> bool:
    """Whether ``hidden`` looks like a number, an address or a name, and not like ordinary words.

    For example, "Refund [ORDER]" is not a masked copy of "Refund all my failed orders".
    """
    tokens = hidden.split()
    ordinary = sum(token.strip(".,!?").isalpha() and token.islower() for token in tokens)
    return len(tokens) == 1 or 2 * ordinary < len(tokens)
