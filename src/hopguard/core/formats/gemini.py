"""Gemini's contents, as dicts or as google-genai's objects. A list can't mix the two."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from hopguard.core.formats.base import (
    ChatMessage,
    MessageFormat,
    Part,
    PartKind,
    field,
    fields_of,
    replaced,
)

_TOOL_FIELDS: dict[str, PartKind] = {
    "function_call": "call",
    "functionCall": "call",
    "function_response": "result",
    "functionResponse": "result",
}
_ATTACHMENTS = ("inline_data", "inlineData", "file_data", "fileData")


def is_sdk_object(item: Any, class_name: str = "Content") -> bool:
    types = sys.modules.get("google.genai.types")
    return types is not None and isinstance(item, getattr(types, class_name))


class GeminiContents(MessageFormat):
    """The format of Gemini's ``contents``."""

    def read(self, item: Any) -> ChatMessage | None:
        return super().read(fields_of(item) if is_sdk_object(item) else item)

    def role(self, item: Any) -> str | None:
        if isinstance(item, (dict, Mapping)) or is_sdk_object(item):
            return super().role(item) or "user"  # the API's default
        return super().role(item)

    def read_part(self, part: Any) -> Part:
        part = fields_of(part) if is_sdk_object(part, "Part") else part
        for name, kind in _TOOL_FIELDS.items():
            if found := field(part, name):
                return kind, field(found, "id") or field(found, "name")
        if field(part, "thought"):
            return "thought", None
        attached = any(field(part, name) for name in _ATTACHMENTS)
        return ("attachment", None) if attached else super().read_part(part)

    def text_part(self, text: str, like: Any = None) -> Any:
        if is_sdk_object(like):
            return sys.modules["google.genai.types"].Part(text=text)
        return {"text": text}

    def with_parts(self, item: Any, parts: list[Any]) -> Any:
        return replaced(item, parts=self._as_parts(parts, item))

    def user(self, text: str, like: Any = None) -> Any:
        make = sys.modules["google.genai.types"].Content if is_sdk_object(like) else dict
        return make(role="user", parts=[self.text_part(text, like)])


GEMINI = GeminiContents()
