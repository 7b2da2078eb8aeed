"""ADK's messages: Gemini's contents, with quotes and instructions in the user's role."""

from __future__ import annotations

import re
from typing import Any

from google.adk.flows.llm_flows.context._fencing import OTHER_AGENT_CONTEXT_PREAMBLE
from google.adk.flows.llm_flows.prompt._instructions import _INSTRUCTION_PREAMBLE
from google.genai import types

from hopguard.adapters.formats import ChatMessage, GeminiContents
from hopguard.adapters.google_adk.contents import text_of

_STATIC_FILE = re.compile(r"Referenced (inline|file) data: \1_data_\d+")
_NO_TEXT = "(A message with no text was left out here.)"  # Gemini refuses an empty message


def is_instruction(content: types.Content) -> bool:
    """Whether ``content`` is an instruction that ADK has put in the user's role.

    ADK does that with a ``static_instruction``'s files, and then with the ``instruction`` as well.
    """
    text = text_of(content) if content.role == "user" else ""
    return text.startswith(_INSTRUCTION_PREAMBLE) or bool(_STATIC_FILE.fullmatch(text))


class AdkContents(GeminiContents):
    def read(self, item: Any) -> ChatMessage | None:
        message = super().read(item)
        if message is None or message.role != "user":
            return message
        if message.text.startswith(OTHER_AGENT_CONTEXT_PREAMBLE):
            return message._replace(kind="quote")
        return message._replace(role="system") if is_instruction(item) else message

    def user(self, text: str, like: Any = None) -> types.Content:
        return types.Content(role="user", parts=[types.Part(text=text)])

    def as_chat(self, item: Any) -> dict[str, Any]:
        parts, text = item.parts or [], text_of(item)
        if results := [part.function_response for part in parts if part.function_response]:
            blocks = [{"type": "tool_result", "tool_use_id": r.id or r.name} for r in results]
            return {"role": "tool", "content": blocks}
        if item.role != "model" and not text.startswith(OTHER_AGENT_CONTEXT_PREAMBLE):
            return {"role": "user", "content": text}
        calls = [{"id": call.id or call.name} for part in parts if (call := part.function_call)]
        return {"role": "assistant", "content": text, "tool_calls": calls}

    def from_chat(self, chat: Any) -> types.Content:
        read = map(self.read_part, self.parts(chat))
        texts = [text for kind, text in read if kind == "text" and text] or [_NO_TEXT]
        own = chat["role"] == "assistant" and not texts[0].startswith(OTHER_AGENT_CONTEXT_PREAMBLE)
        parts = [types.Part(text=text) for text in texts]
        return types.Content(role="model" if own else "user", parts=parts)


CONTENTS = AdkContents()
