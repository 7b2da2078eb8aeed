"""What the guard needs of a message format, with defaults for a role and a list of parts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from hopguard.core.verbatim import GAP

PartKind = Literal["text", "call", "result", "thought", "compaction", "attachment", "other"]
Part = tuple[PartKind, Any]  # a part's kind, and its text or the ID of its tool call

_ROLES = {
    "user": "user",
    "human": "user",
    "system": "system",
    "developer": "system",
    "tool": "tool",
    "function": "tool",
}


class ChatMessage(NamedTuple):
    """What the checks need to know of one message."""

    role: str  # user, system, assistant or tool
    text: str
    calls: tuple[Any, ...] = ()  # IDs of the tool calls that it makes
    results: tuple[Any, ...] = ()  # IDs of the tool calls that it answers
    id: Any = None  # the framework's ID for the message, if editing the text leaves the ID as is
    kind: Literal["message", "quote", "item", "reasoning", "compaction"] = "message"
    """A ``quote`` has the user's role, but an agent wrote it. An ``item`` can't hold text.

    The provider needs a ``reasoning`` item to stay beside the item that follows it. The provider
    reads nothing that comes before a ``compaction``.
    """

    @property
    def is_users(self) -> bool:
        return self.role == "user" and self.kind == "message"


def field(item: Any, name: str) -> Any:
    # dict comes first only for speed: this runs many times for each message of a long chat.
    return item.get(name) if isinstance(item, (dict, Mapping)) else getattr(item, name, None)


def fields_of(model: Any) -> dict[str, Any]:
    """Return a pydantic model's fields as a dict, for reading only.

    Looking up a missing field is slow on the model itself.
    """
    return {**vars(model), **extra} if (extra := model.__pydantic_extra__) else vars(model)


def replaced(item: Any, **fields: Any) -> Any:
    """Copy a dict or an object with new values for some fields."""
    if isinstance(item, Mapping):
        return {**item, **fields}
    duplicate = copy.copy(item)
    for name, value in fields.items():
        object.__setattr__(duplicate, name, value)  # a frozen class's __setattr__ would raise
    return duplicate


class MessageFormat:
    """Reads and writes one kind of message. No method changes the message that it is given."""

    call_lists: tuple[str, ...] = ()  # the fields that list a message's tool calls
    always_merged = False

    def of(self, item: Any) -> MessageFormat:
        """Return the format of one message, where a list may mix them."""
        return self

    def read(self, item: Any) -> ChatMessage | None:
        """Return what the checks need to know of ``item``, or ``None`` if it isn't a message."""
        if (role := self.role(item)) is None:
            return None
        texts, calls, results, compacts = [], [], [], False
        for key in self.call_lists:
            if listed := field(item, key):
                calls += [field(call, "id") for call in listed]
        if (answered := field(item, "tool_call_id")) is not None:
            results.append(answered)
        for part in self.parts(item):
            kind, value = self.read_part(part)
            if kind == "text":
                texts.append(value)
            elif kind == "call":
                calls.append(value)
            elif kind == "result":
                results.append(value)
            elif kind == "compaction":
                compacts = True
        return ChatMessage(
            role,
            "\n".join(texts),
            tuple(calls),
            tuple(results),
            self.id(item),
            "compaction" if compacts else "message",
        )

    def role(self, item: Any) -> str | None:
        """Return "user", "system", "assistant" or "tool", or ``None`` if it isn't a message."""
        label = field(item, "role") or field(item, "type")
        return _ROLES.get(label, "assistant") if isinstance(label, str) else None

    def id(self, item: Any) -> Any:
        """Return the message's ID, if it has one that stays the same when its text is edited."""
        return None

    def parts(self, item: Any) -> list[Any]:
        """Return the parts of a message's content. A part may be a bare string."""
        content = field(item, "content") or field(item, "parts") or []
        return list(content) if isinstance(content, (list, tuple)) else [content]

    def read_part(self, part: Any) -> Part:
        """Return a part's kind, with its text or the ID of its call."""
        text = part if isinstance(part, str) else field(part, "text")
        return ("text", text) if isinstance(text, str) else ("other", None)

    def text_part(self, text: str, like: Any = None) -> Any:
        """Return a new text part. ``like`` is the message that the part is for."""
        return {"type": "text", "text": text}

    def with_parts(self, item: Any, parts: list[Any]) -> Any:
        """Return a copy of a message with these parts. String content stays a string if it can."""
        was_text = not isinstance(field(item, "content"), (list, tuple))
        if was_text and all(isinstance(part, str) for part in parts):
            return replaced(item, content=GAP.join(parts))
        return replaced(item, content=self._as_parts(parts, item))

    def user(self, text: str, like: Any = None) -> Any:
        """Return a new user message. ``like`` is another message of the same list."""
        return {"role": "user", "content": text}

    def system(self, text: str, like: Any = None) -> Any:
        """Return a new system message, or ``None`` if the API takes none in its list."""
        return None

    def as_chat(self, item: Any) -> Any:
        """Return the message as a history filter sees it."""
        return item

    def from_chat(self, chat: Any) -> Any:
        """Convert a message that a history filter made or changed back to this format."""
        return chat

    def attachments(self, item: Any) -> list[Any]:
        """Return a message's images and files."""
        return [part for part in self.parts(item) if self.read_part(part)[0] == "attachment"]

    def with_added(self, item: Any, added: Sequence[Any], *, front: bool) -> Any:
        """Add texts and attachments at one end of a message."""
        parts = self.parts(item)
        return self.with_parts(item, [*added, *parts] if front else [*parts, *added])

    def with_texts(self, item: Any, change: Callable[[str], str]) -> Any:
        """Change each text, and leave out any that becomes empty."""
        parts = []
        for part in self.parts(item):
            kind, text = self.read_part(part)
            if kind != "text" or (new := change(text)) == text:
                parts.append(part)
            elif new:
                parts.append(new if isinstance(part, str) else self.with_part_text(part, new))
        return self.with_parts(item, parts)

    def with_part_text(self, part: Any, text: str) -> Any:
        return replaced(part, text=text)

    def without_tools(self, item: Any) -> Any:
        """Return the message without its tool calls and results, or ``None`` if nothing is left.

        Thoughts are removed too, because they led to the calls and a message may not end with one.
        """
        dropped = ("call", "result", "thought")
        parts = [part for part in self.parts(item) if self.read_part(part)[0] not in dropped]
        if self.role(item) == "tool" or not parts:
            return None
        return self.without_call_lists(self.with_parts(item, parts))

    def without_call_lists(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: value for key, value in item.items() if key not in self.call_lists}
        # OpenAI refuses an empty list.
        return replaced(item, **{key: None for key in self.call_lists if field(item, key)})

    def without_reasoning(self, item: Any) -> Any:
        """Return a form of the item that is valid without the reasoning before it, or ``None``."""
        return item

    def _as_parts(self, parts: list[Any], like: Any) -> list[Any]:
        return [self.text_part(part, like) if isinstance(part, str) else part for part in parts]
