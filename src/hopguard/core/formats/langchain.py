"""LangChain's messages and ``(role, content)`` pairs, whose parts may be any provider's."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from hopguard.core.formats.anthropic import ANTHROPIC
from hopguard.core.formats.base import ChatMessage, MessageFormat, Part, field, fields_of, replaced
from hopguard.core.formats.bedrock import BEDROCK
from hopguard.core.formats.openai_chat import OPENAI_CHAT
from hopguard.core.formats.openai_responses import OPENAI_RESPONSES

_CALLS = ("tool_call", "invalid_tool_call", "tool_call_chunk")
_THOUGHTS = ("reasoning", "reasoning_content")
_ATTACHMENTS = ("audio", "video", "media")
PARTS = frozenset((*_CALLS, *_THOUGHTS, *_ATTACHMENTS))
# Suffixes of the part types for tools that the provider runs itself.
_HOSTED = ("_call", "server_tool_result")
_CHUNKS = {"HumanMessageChunk": "user", "SystemMessageChunk": "system"}


def is_message(item: Any) -> bool:
    messages = sys.modules.get("langchain_core.messages")
    return messages is not None and isinstance(item, messages.BaseMessage)


def is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


class LangChainMessages(MessageFormat):
    """The format of LangChain's messages."""

    call_lists = ("tool_calls", "invalid_tool_calls", "tool_call_chunks")

    def read(self, item: Any) -> ChatMessage | None:
        return super().read(fields_of(item) if is_message(item) else _as_dict(item))

    def role(self, item: Any) -> str | None:
        return _CHUNKS.get(field(item, "type")) or super().role(_as_dict(item))

    def id(self, item: Any) -> Any:
        return field(item, "id")

    def parts(self, item: Any) -> list[Any]:
        return super().parts(_as_dict(item))

    def read_part(self, part: Any) -> Part:
        if isinstance(part, str):
            return "text", part
        if (label := field(part, "type")) in _CALLS:
            return "call", field(part, "id")
        if label in PARTS:
            return "thought" if label in _THOUGHTS else "attachment", None
        others = (ANTHROPIC, OPENAI_CHAT, OPENAI_RESPONSES) if label else (BEDROCK,)
        read = (other.read_part(part) for other in others)
        return next((found for found in read if found[0] != "other"), ("other", None))

    def with_parts(self, item: Any, parts: list[Any]) -> Any:
        made = super().with_parts(_as_dict(item), parts)
        return (item[0], made["content"]) if is_pair(item) else made

    def user(self, text: str, like: Any = None) -> Any:
        if is_pair(like):
            return "user", text
        # LangChain reads the role from a message's class, and treats `role` as an extra field.
        if is_message(like):
            return sys.modules["langchain_core.messages"].HumanMessage(text)
        return super().user(text)

    def system(self, text: str, like: Any = None) -> Any:
        if is_message(like):
            return sys.modules["langchain_core.messages"].SystemMessage(text)
        return ("system", text) if is_pair(like) else {"role": "system", "content": text}

    def without_tools(self, item: Any) -> Any:
        """Remove the tool calls. If reasoning goes too, drop text IDs and hosted tools' parts.

        OpenAI rejects a part that it has stored unless the part's reasoning comes with it.
        """
        left = super().without_tools(item)
        if left is None or all(field(part, "type") != "reasoning" for part in self.parts(item)):
            return left
        parts = [
            {key: value for key, value in part.items() if key != "id"}
            if isinstance(part, Mapping) and part.get("type") == "text"
            else part
            for part in self.parts(left)
            if not str(field(part, "type")).endswith(_HOSTED)
        ]
        return self.with_parts(left, parts) if parts else None

    def without_call_lists(self, item: Any) -> Any:
        if isinstance(item, (Mapping, tuple)):
            return item if is_pair(item) else super().without_call_lists(item)
        # A LangChain message needs empty lists here, not None. It also keeps a second copy of the
        # calls in `additional_kwargs`.
        extra = super().without_call_lists(item.additional_kwargs)
        lists: dict[str, Any] = {key: [] for key in self.call_lists if field(item, key)}
        return replaced(item, additional_kwargs=extra, **lists)


def _as_dict(item: Any) -> Any:
    return {"role": item[0], "content": item[1]} if is_pair(item) else item


LANGCHAIN = LangChainMessages()
