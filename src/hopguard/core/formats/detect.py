"""Detecting the format of a message list, when no adapter has named the format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hopguard.core.formats import anthropic, gemini, langchain, openai_responses
from hopguard.core.formats.base import ChatMessage, MessageFormat, field
from hopguard.core.formats.bedrock import BEDROCK
from hopguard.core.formats.openai_chat import OPENAI_CHAT

_BY_PART: dict[Any, MessageFormat] = {
    **dict.fromkeys(openai_responses.PARTS, openai_responses.OPENAI_RESPONSES),
    **dict.fromkeys(anthropic.PARTS, anthropic.ANTHROPIC),
    **dict.fromkeys(langchain.PARTS, langchain.LANGCHAIN),
}


def format_of(item: Any) -> MessageFormat:
    """Detect the format of one message.

    A text-only message looks the same in several formats, and is treated as OpenAI's.
    """
    if not isinstance(item, (dict, Mapping)) and (
        langchain.is_pair(item) or langchain.is_message(item)
    ):
        return langchain.LANGCHAIN
    content, has_role = field(item, "content"), bool(field(item, "role"))
    if isinstance(parts := field(item, "parts"), (list, tuple)):
        tools = any(field(part, "toolUse") or field(part, "toolResult") for part in parts)
        return BEDROCK if tools else gemini.GEMINI
    if not has_role and (content is None or field(item, "type") == "reasoning"):
        return openai_responses.OPENAI_RESPONSES
    if not isinstance(content, (list, tuple)) or not content:
        return OPENAI_CHAT
    labels = [label for part in content if isinstance(label := field(part, "type"), str)]
    if not labels and all(isinstance(part, Mapping) for part in content):
        return BEDROCK
    found = {_BY_PART[label] for label in labels if label in _BY_PART}
    if len(found) > 1 or (found and field(item, "tool_calls")):
        return langchain.LANGCHAIN  # the only format that mixes several providers' parts
    return found.pop() if found else OPENAI_CHAT


class DetectedFormat(MessageFormat):
    """Reads each message in its own format, and writes new ones like the first user message."""

    def __init__(self, items: Sequence[Any] = ()) -> None:
        users = (item for item in items if (message := self.read(item)) and message.role == "user")
        self._sample = next(users, items[0] if items else None)
        self._format = format_of(self._sample) if items else OPENAI_CHAT
        if self._format is BEDROCK and not all(format_of(item) is BEDROCK for item in items):
            self._format = OPENAI_CHAT
        self.always_merged = self._format.always_merged

    def of(self, item: Any) -> MessageFormat:
        return format_of(item)

    def read(self, item: Any) -> ChatMessage | None:
        return format_of(item).read(item)

    def user(self, text: str, like: Any = None) -> Any:
        return self._format.user(text, self._sample)

    def system(self, text: str, like: Any = None) -> Any:
        """Return a new system message if the list holds LangChain's messages, or else ``None``.

        A list of dicts may be for Anthropic, which takes no system message in the list. Its
        messages may not reveal that until a later turn, or ever.
        """
        is_langchain = langchain.is_pair(self._sample) or langchain.is_message(self._sample)
        return self._format.system(text, self._sample) if is_langchain else None


ANY_FORMAT = DetectedFormat()
