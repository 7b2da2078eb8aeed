"""Amazon Bedrock's Converse API. Content is a list of blocks, each with one key and no type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hopguard.core.formats.base import MessageFormat, Part, replaced

_ATTACHMENTS = ("image", "document", "video", "audio")


class BedrockConverse(MessageFormat):
    always_merged = True  # Bedrock requires the user's and the assistant's messages to alternate

    def read_part(self, part: Any) -> Part:
        if not isinstance(part, Mapping):
            return super().read_part(part)
        if "toolUse" in part:
            return "call", part["toolUse"].get("toolUseId")
        if "toolResult" in part:
            return "result", part["toolResult"].get("toolUseId")
        if "reasoningContent" in part:
            return "thought", None
        if "text" in (guarded := part.get("guardContent") or {}):  # marked for a Bedrock guardrail
            return super().read_part(guarded["text"])
        attached = any(key in part for key in _ATTACHMENTS)
        return ("attachment", None) if attached else super().read_part(part)

    def text_part(self, text: str, like: Any = None) -> Any:
        return {"text": text}

    def with_part_text(self, part: Any, text: str) -> Any:
        if "guardContent" in part:
            return {"guardContent": {"text": replaced(part["guardContent"]["text"], text=text)}}
        return super().with_part_text(part, text)

    def with_parts(self, item: Any, parts: list[Any]) -> Any:
        """Copy a message with these parts, dropping any cache point that has no block to mark.

        A cache point marks the block just before it.
        """
        blocks: list[Any] = []
        for block in self._as_parts(parts, item):
            if "cachePoint" not in block or (blocks and "cachePoint" not in blocks[-1]):
                blocks.append(block)
        return replaced(item, content=blocks)

    def user(self, text: str, like: Any = None) -> Any:
        return {"role": "user", "content": [{"text": text}]}

    def without_tools(self, item: Any) -> Any:
        left = super().without_tools(item)
        return left if left and self.parts(left) else None


BEDROCK = BedrockConverse()
