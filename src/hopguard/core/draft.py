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
    """``items`` and ``chat`` stay in step. The first ``kept`` are at the provider, and fixed."""

    def __init__(
        self, items: Sequence[Any], format: MessageFormat, instructions: str | None, kept: int
    ) -> None:
        self.items = list(items)
        self.chat = messages.read_all(items, format)
        self.format = format
        self.instructions = instructions  # None where the API takes none apart from the list
        self.kept = kept
        self._like = items[0] if items else None
        self._opening = next((m for m in self.chat if m.role != "system"), None)

    def refill(self, items: Sequence[Any]) -> None:
        """Take what a history filter left. New messages are still made like the first list's."""
        self.items, self.chat = list(items), messages.read_all(items, self.format)

    def mend_start(self) -> None:
        """Have the user speak first if they did, or if nobody else can. Call it last.

        A compaction stands for the start. Gemini takes a greeting there, but no call.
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
        """A stand-in for a missing message gives way to the text."""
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
            front = not self.chat[index].results  # which must come first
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
