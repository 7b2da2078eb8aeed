"""OpenAI's Responses API, where calls, results and reasoning are items of their own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hopguard.core.formats.base import ChatMessage, MessageFormat, Part, field, replaced

_ATTACHMENTS = ("input_image", "input_file")
PARTS = frozenset({"input_text", "output_text", "function_call", *_ATTACHMENTS})
_NEED_NO_ID = ("function_call", "custom_tool_call", "shell_call", "apply_patch_call")


class OpenAIResponses(MessageFormat):
    """The format of input items in OpenAI's Responses API."""

    def read(self, item: Any) -> ChatMessage | None:
        label = field(item, "type")
        if field(item, "role") or not isinstance(label, str):
            return super().read(item)
        if (call_id := field(item, "call_id")) is not None:
            if label.endswith("_output"):
                return ChatMessage("tool", "", results=(call_id,), kind="item")
            return ChatMessage("assistant", "", calls=(call_id,), kind="item")
        if label == "reasoning":
            return ChatMessage("assistant", "", kind="reasoning")
        if label == "compaction":
            return ChatMessage("assistant", "", kind="compaction")
        return ChatMessage("assistant", "", kind="item")

    def read_part(self, part: Any) -> Part:
        label = field(part, "type")
        if label == "function_call":  # LangChain keeps the items of one response as parts
            return "call", field(part, "call_id") or field(part, "id")
        return ("attachment", None) if label in _ATTACHMENTS else super().read_part(part)

    def text_part(self, text: str, like: Any = None) -> Any:
        return {"type": "input_text", "text": text}

    def system(self, text: str, like: Any = None) -> Any:
        return {"role": "system", "content": text}

    def without_tools(self, item: Any) -> Any:
        return super().without_tools(item) if field(item, "role") else None

    def without_reasoning(self, item: Any) -> Any:
        """Return the item without its ID, so that the API looks for no reasoning before it."""
        if field(item, "id") is None:
            return item
        if field(item, "role") and (message := self.read(item)):
            return {"role": "assistant", "content": message.text}
        if field(item, "type") not in _NEED_NO_ID:
            return None
        if isinstance(item, Mapping):
            return {key: value for key, value in item.items() if key != "id"}
        return replaced(item, id=None)


OPENAI_RESPONSES = OpenAIResponses()
