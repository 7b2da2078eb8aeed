"""Anthropic's Messages API, which takes the system prompt separately from the message list."""

from __future__ import annotations

from typing import Any

from hopguard.core.formats.base import MessageFormat, Part, PartKind, field

# Each type of block, with its kind and the field that holds the ID of its call.
_BLOCKS: dict[str, tuple[PartKind, str]] = {
    "tool_use": ("call", "id"),
    "tool_result": ("result", "tool_use_id"),
    "thinking": ("thought", ""),
    "redacted_thinking": ("thought", ""),
    "compaction": ("compaction", ""),
    "image": ("attachment", ""),
    "document": ("attachment", ""),
}
PARTS = frozenset(_BLOCKS)


class AnthropicMessages(MessageFormat):
    def read_part(self, part: Any) -> Part:
        if (block := _BLOCKS.get(field(part, "type"))) is None:
            return super().read_part(part)
        return block[0], field(part, block[1])


ANTHROPIC = AnthropicMessages()
