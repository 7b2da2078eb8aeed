"""A copy of a message list that the guard is adding to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hopguard.core import messages
from hopguard.core.formats.anthropic import ANTHROPIC
from hopguard.core.formats.base import ChatMessage, MessageFormat, field
from hopguard.core.formats.openai_chat import OPENAI_CHAT
from hopguard.core.formats.openai_responses import OPENAI_RESPONSES
from hopguard.core.verbatim import GAP


class Draft:
    """A message list in two forms that stay in step: ``items`` as given, and ``chat`` as read.

    The provider already holds the first ``kept`` messages, so those can't be changed.
    """

    def __init__(
        self, items: Sequence[Any], format: MessageFormat, instructions: str | None, kept: int
    ) -> None:
        self.items = list(items)
        self.chat = messages.read_all(items, format)
        self.format = format
        self.instructions = instructions  # None if the API takes no separate system prompt
        self.kept = kept
        self._like = items[0] if items else None
        self._opening = next((m for m in self.chat if m.role != "system"), None)

    def refill(self, items: Sequence[Any]) -> None:
        """Replace the messages with a history filter's result.

        New messages are still modelled on the original list.
        """
        self.items, self.chat = list(items), messages.read_all(items, self.format)

    def mend_start(self) -> None:
        """Insert a placeholder user message if the list no longer starts validly. Call this last.

        A list that started with a user message or a compaction must still start with one of those.
        Any other list needs the placeholder only if nothing is left but system messages, or if it
        now starts with a tool call: Gemini accepts an assistant's greeting there, but not a call.
        """
        index, was = self._past_system(), self._opening
        first = self.chat[index] if index < len(self.chat) else None
        if was is None or (first and _may_start(first)):
            return
        if first is None or _may_start(was) or (first.calls and not was.calls):
            self.insert_user(index, messages.LEFT_OUT)

    def size(self) -> int:
        return len(self.instructions or "") + sum(len(message.text) for message in self.chat)

    def bounds(self) -> tuple[int, int]:
        head, end = messages.bounds(self.chat)
        while self.kept and head < len(self.chat) and (head < self.kept or self.chat[head].results):
            head += 1
        return head, max(head, end)

    def replace(self, index: int, item: Any) -> None:
        self.items[index], (self.chat[index],) = item, messages.read_all([item], self.format)

    def insert(self, index: int, item: Any) -> None:
        self.items.insert(index, item)
        self.chat[index:index] = messages.read_all([item], self.format)

    def remove(self, index: int) -> None:
        del self.items[index], self.chat[index]

    def insert_user(self, index: int, text: str) -> None:
        self.insert(index, self.format.user(text, self._like))

    def insert_system(self, text: str) -> bool:
        """Add to the end of the system prompt. False if the API has no place for one."""
        leading = self._past_system()
        if self.instructions is not None:
            self.instructions = GAP.join(filter(None, [self.instructions, text]))
        elif self.kept or messages.first_read(self.chat):
            return False
        elif leading and self.takes_text(leading - 1, "system"):
            self.join(leading - 1, text, front=False)
        elif (system := self.format.system(text, self._like)) is not None:
            self.insert(leading, system)
        else:
            return False
        return True

    def takes_text(self, index: int, role: str = "user") -> bool:
        if not self.kept <= index < len(self.chat) or self.chat[index].role != role:
            return False
        item = self.items[index]
        return self.chat[index].kind != "item" and bool(self.format.of(item).parts(item))

    def join(self, index: int, text: str, *, front: bool) -> None:
        """Add ``text`` to message ``index``. If that is the `LEFT_OUT` placeholder, replace it."""
        item = self.items[index]
        own = self.format.of(item)
        if self.chat[index].text == messages.LEFT_OUT:
            self.replace(index, own.with_texts(item, lambda _: text))
        else:
            self.replace(index, own.with_added(item, [text], front=front))

    def put(self, index: int, text: str) -> int:
        """Put text before message ``index``, never as a second user message in a row.

        Returns the index of the message that holds it.
        """
        while index < len(self.chat) and self.chat[index].results:
            index += 1
        if self.takes_text(index):
            self.join(index, text, front=True)
        elif self.takes_text(index - 1):
            self.join(index := index - 1, text, front=False)
        else:
            self.insert_user(index, text)
        return index

    def attach(self, index: int, parts: Sequence[Any], source: MessageFormat) -> bool:
        """Add images and files to a message. False if they are in another provider's format."""
        item = self.items[index]
        own = self.format.of(item)
        # A message of plain text is the same for OpenAI's two APIs and for Anthropic's.
        plain = own is OPENAI_CHAT and isinstance(item, Mapping)
        if isinstance(own, type(source)) or (own is OPENAI_CHAT and source is ANTHROPIC):
            front = not self.chat[index].results  # tool results must come first in a message
            self.replace(index, own.with_added(item, parts, front=front))
        elif plain and source is OPENAI_RESPONSES and isinstance(field(item, "content"), str):
            self.replace(index, source.with_added(item, parts, front=True))
        else:
            return False
        return True

    def _past_system(self) -> int:
        return next((i for i, m in enumerate(self.chat) if m.role != "system"), len(self.chat))


def _may_start(message: ChatMessage) -> bool:
    return message.role == "user" or message.kind == "compaction"
