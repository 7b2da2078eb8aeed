"""Reading a list of chat messages: who said what, and where new text may go."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, SupportsIndex

from hopguard.core.formats.base import ChatMessage, MessageFormat
from hopguard.core.formats.detect import ANY_FORMAT
from hopguard.core.lazy import lazy
from hopguard.core.phrases import absent
from hopguard.core.verbatim import find_near, is_block

# A placeholder user message, for where a history filter would leave the roles out of order. It asks
# for nothing, so that no model can mistake it for the user's consent.
LEFT_OUT = "(Part of this conversation was left out here.)"
_NO_MESSAGE = ChatMessage("assistant", "", kind="item")
# After this many texts are not found in any message, an index of the words is worth building.
_FEW_SEARCHES = 16


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, (list, tuple)) and (not prompt or any(map(ANY_FORMAT.read, prompt)))


def read_all(items: Iterable[Any], format: MessageFormat = ANY_FORMAT) -> list[ChatMessage]:
    """Read each item of a list. An item that isn't a message is read as having no text."""
    return [format.read(item) or _NO_MESSAGE for item in items]


def read_backwards(items: Sequence[Any], format: MessageFormat) -> Iterator[ChatMessage]:
    """Like `read_all`, but newest first, and only as far as the caller goes."""
    return (format.read(item) or _NO_MESSAGE for item in reversed(items))


def user_turns(prompt: Any) -> list[str]:
    """Return what the user said in a string or a message list, oldest first."""
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, (list, tuple)):
        return []
    chat = read_all(prompt)
    return [chat[index].text for index in turn_indexes(chat)]


def turn_indexes(chat: Sequence[ChatMessage]) -> list[int]:
    """Return the indexes of the user's turns, skipping earlier messages that the guard wrote.

    The last turn counts even if it has no text, such as a picture.
    """
    said = [i for i, m in enumerate(chat) if _is_a_turn(m)]
    return [i for i in said if i == said[-1] or not is_ours(chat[i].text)]


def last_turn(items: Sequence[Any], format: MessageFormat) -> tuple[Any, ChatMessage] | None:
    """Return the user's last turn, as given and as read, without reading what came before it."""
    read = zip(reversed(items), read_backwards(items, format), strict=True)
    return next(((item, message) for item, message in read if _is_a_turn(message)), None)


def _is_a_turn(message: ChatMessage) -> bool:
    return message.is_users and bool(message.text or not message.results)


def is_ours(text: str) -> bool:
    """Whether a message is one that the guard wrote, and that an app has stored."""
    return text == LEFT_OUT or is_block(text)


def opens_turn(message: ChatMessage) -> bool:
    return message.role == "user" and not message.results


def first_read(chat: Sequence[ChatMessage]) -> int:
    """Return the index of the first message that the provider reads, past any compaction."""
    return max((i + 1 for i, m in enumerate(chat) if m.kind == "compaction"), default=0)


def bounds(chat: Sequence[ChatMessage]) -> tuple[int, int]:
    """Return the first and the last index before which a new message may go."""
    end = len(chat)
    answered = {call for message in chat for call in message.results}
    for index in reversed(range(end)):
        if not chat[index].calls and not chat[index].results:
            break
        if not answered.issuperset(chat[index].calls):
            end = index  # the receiver has yet to append this call's result
    while end and chat[end - 1].kind == "reasoning":
        end -= 1
    if head := first_read(chat):
        while head < len(chat) and chat[head].results:
            head += 1
    else:
        head = next((i for i, m in enumerate(chat) if m.role != "system"), end)
    return head, max(head, end)


def locate(words: Sequence[str], messages: Sequence[ChatMessage]) -> list[int]:
    """Return the index of the user message that holds each of ``words``, or -1.

    Other roles don't count: an assistant's "yes or no?" is not the user's "yes".
    """
    start = first_read(messages)
    said = {index: m.text for index, m in enumerate(messages) if m.is_users and index >= start}
    exact: dict[str, list[int]] = {}
    for index in reversed(said):
        exact.setdefault(said[index], []).append(index)
    places, cursor, search = [], 0, _TurnSearch(said, words)
    for text in words:
        if whole := exact.get(text):
            at = whole.pop() if len(whole) > 1 else whole[0]
        else:
            at = search.find(text, cursor)
        places.append(at)
        cursor = max(at, cursor)
    return places


class _TurnSearch:
    """Finds texts inside messages, without reading every message for each of many texts."""

    def __init__(self, said: dict[int, str], texts: Sequence[str]) -> None:
        self._texts = texts
        self._said = said
        self._all = list(said)
        self._missing: set[str] = set()
        self._hints: dict[int, int] = {}  # where in each message the last text was found

    def find(self, text: str, cursor: int) -> int:
        """Return the index of a message that contains ``text``, or -1.

        Turns are usually in order, so the search starts at ``cursor``, where the last one was
        found.
        """
        if text in self._missing:
            return -1
        among = self._all if len(self._missing) < _FEW_SEARCHES else self._candidates(text)
        start = bisect_left(among, cursor)
        for place in chain(range(start, len(among)), range(start)):
            index = among[place]
            said, hint = self._said[index], self._hints.get(index, 0)
            if (hint or text in said) and (at := find_near(text, said, hint)) >= 0:
                self._hints[index] = at
                return index
        self._missing.add(text)
        if len(self._missing) == _FEW_SEARCHES:
            self._missing |= absent(self._texts, self._joined)
        return -1

    def _candidates(self, text: str) -> list[int]:
        """Return the indexes of the messages that could contain ``text``.

        Only the text's inner words are looked up. Its first and last words could be parts of longer
        words in a message.
        """
        holders = [self._by_word.get(word, []) for word in text.split()[1:-1]]
        return min(holders, key=len) if holders else self._all if text in self._joined else []

    @lazy
    def _joined(self) -> str:
        return "\n".join(self._said.values())

    @lazy
    def _by_word(self) -> dict[str, list[int]]:
        holders: dict[str, list[int]] = {}
        for index, said in self._said.items():
            for word in set(said.split()):
                holders.setdefault(word, []).append(index)
        return holders


class Relay(list[Any]):
    """A restored copy of a message list. What the agent adds also reaches the caller's list."""

    def __init__(self, items: Iterable[Any], source: list[Any]) -> None:
        super().__init__(items)
        # Relays of relays share one flat list, so that a long chain can't overflow the stack.
        self._targets: list[list[Any]] = [source, *getattr(source, "_targets", ())]

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        added = list(items)
        super().extend(added)
        for target in self._targets:
            if isinstance(target, Relay):
                list.extend(target, added)
            else:
                target.extend(added)

    def __iadd__(self, items: Iterable[Any]) -> Relay:  # type: ignore[misc]
        self.extend(items)
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (list(self),)
