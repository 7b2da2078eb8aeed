"""Translates the framework's messages."""

from __future__ import annotations

from typing import Any

from agent_framework import AgentExecutorRequest, Message, WorkflowMessage

from hopguard.adapters import user_turns


def as_chat(message: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [{"type": "text", "text": message.text}] if message.text else []
    for content in message.contents:
        if content.type == "function_call":
            parts.append({"type": "tool_use", "id": content.call_id})
        elif content.type == "function_result":
            parts.append({"type": "tool_result", "tool_use_id": content.call_id})
    return {"role": message.role, "content": parts}


def from_chat(message: dict[str, Any]) -> Message:
    return Message(message["role"], [message["content"]])


def words_in(given: Any) -> list[str]:
    """Return the user's turns in an input. One of the app's own types has none."""
    if isinstance(given, WorkflowMessage):
        given = given.data
    if isinstance(given, AgentExecutorRequest):
        given = given.messages
    items = given if isinstance(given, (list, tuple)) else [given]
    return user_turns(
        [
            as_chat(item) if isinstance(item, Message) else {"role": "user", "content": item}
            for item in items
            if isinstance(item, (Message, str))
        ]
    )


def is_broadcast(message: Any) -> bool:
    """Whether a message between executors only tells an agent what was said."""
    data = message.data if isinstance(message, WorkflowMessage) else message
    return isinstance(data, AgentExecutorRequest) and not data.should_respond


def last_text(given: Any) -> str:
    """Return the text of an agent's input, or of its last message."""
    last = given[-1] if isinstance(given, (list, tuple)) and given else given
    return last if isinstance(last, str) else getattr(last, "text", None) or ""
