"""The format of what a LangChain chat model reads, which is always message objects."""

from __future__ import annotations

from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, convert_to_messages

from hopguard.adapters.formats import LangChainMessages


class ChatModelMessages(LangChainMessages):
    def user(self, text: str, like: Any = None) -> Any:
        return HumanMessage(text)

    def system(self, text: str, like: Any = None) -> Any:
        return SystemMessage(text)

    def as_chat(self, item: Any) -> Any:
        role = item.role if item.type == "chat" else self.role(item)
        chat: dict[str, Any] = {"role": role, "content": item.content}
        if hasattr(item, "tool_call_id"):
            chat["tool_call_id"] = item.tool_call_id
        elif isinstance(item, AIMessage) and (item.tool_calls or item.invalid_tool_calls):
            chat["tool_calls"] = [*item.tool_calls, *item.invalid_tool_calls]
        return chat

    def from_chat(self, chat: Any) -> Any:
        calls = chat.get("tool_calls") or () if isinstance(chat, dict) else ()
        if invalid := [call for call in calls if call.get("type") == "invalid_tool_call"]:
            valid = [call for call in calls if call not in invalid]
            return AIMessage(chat["content"], tool_calls=valid, invalid_tool_calls=invalid)
        return convert_to_messages([chat])[0]


MESSAGES = ChatModelMessages()
