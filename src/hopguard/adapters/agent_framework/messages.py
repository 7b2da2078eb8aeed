"""Finds the user's words in what a workflow or an agent is given."""

from __future__ import annotations

from typing import Any

from agent_framework import AgentExecutorRequest, Message, WorkflowMessage

from hopguard.adapters import user_turns
from hopguard.adapters.agent_framework.formats import MESSAGES


def messages_in(given: Any) -> list[Message]:
    """Return an input as messages. One of the app's own types has none."""
    if isinstance(given, WorkflowMessage):
        given = given.data
    if isinstance(given, AgentExecutorRequest):
        given = given.messages
    items = given if isinstance(given, (list, tuple)) else [given]
    return [
        item if isinstance(item, Message) else Message("user", [item])
        for item in items
        if isinstance(item, (Message, str))
    ]


def words_in(given: Any) -> list[str]:
    """Return the user's turns in an input."""
    return user_turns([MESSAGES.as_chat(message) for message in messages_in(given)])


def is_broadcast(message: Any) -> bool:
    """Whether a message between executors only tells an agent what was said."""
    data = message.data if isinstance(message, WorkflowMessage) else message
    return isinstance(data, AgentExecutorRequest) and not data.should_respond


def last_text(given: Any) -> str:
    """Return the text of an agent's input, or of its last message."""
    last = given[-1] if isinstance(given, (list, tuple)) and given else given
    return last if isinstance(last, str) else getattr(last, "text", None) or ""
