"""What a graph's list of messages needs after a stop or a correction, to be valid and complete."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ToolMessage,
    convert_to_openai_messages,
)
from langgraph.channels import LastValue

from hopguard.adapters.langgraph import words
from hopguard.adapters.langgraph.state import SubgraphWork

KEY = "messages"


def conversations(channels: Mapping[str, Any], keys: Iterable[str]) -> dict[str, list[Any]]:
    """Pick the keys of a state that hold messages, each with its list."""
    held = {key: channels[key].get() for key in keys if channels[key].is_available()}
    return {
        key: value
        for key, value in held.items()
        if isinstance(value, list)
        and (key == KEY or any(isinstance(item, AIMessage) for item in value))
    }


def error_result(call_id: str, name: str | None, text: str) -> ToolMessage:
    return ToolMessage(text, tool_call_id=call_id, name=name, status="error", id=str(uuid.uuid4()))


def open_calls(held: list[Any]) -> list[tuple[str, str | None]]:
    """Return the ID and tool name of each unanswered tool call at the end of the list."""
    answered = set()
    for item in reversed(held):
        for message in words.messages_in([item], None):
            if isinstance(message, ToolMessage):
                answered.add(message.tool_call_id)
                continue
            if not isinstance(message, AIMessage):
                return []
            calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
            return [(c["id"], c["name"]) for c in calls if c["id"] and c["id"] not in answered]
    return []


def missing_from(
    held: list[Any], work: Iterable[SubgraphWork], result: Callable[[str, str | None], ToolMessage]
) -> list[Any]:
    """Return what to append: each subgraph's own messages, and a ``result`` for each open call.

    A subgraph that was given none of the ``held`` messages worked in private, so its messages are
    left out.
    """
    whole, known = [*held], set(map(_identity, held))
    for given, ended_with in work:
        if known.isdisjoint(map(_identity, given)):
            continue
        for message in _added(given, ended_with):
            if _identity(message) not in known:
                known.add(_identity(message))
                if isinstance(message, AIMessage):
                    whole += [result(*call) for call in open_calls(whole)]
                whole.append(message)
    whole += [result(*call) for call in open_calls(whole)]
    return whole[len(held) :]


def appending(channel: Any, held: list[Any], messages: list[Any]) -> list[Any]:
    """Return the write that appends ``messages``, as dicts if the app stores replies as dicts."""
    if any(isinstance(item, dict) and item.get("role") == "assistant" for item in held):
        messages = list(convert_to_openai_messages(messages))
    return [*held, *messages] if is_plain(channel) else messages


def is_plain(channel: Any) -> bool:
    """Whether a key of the state has no reducer, so that a write replaces its value."""
    return isinstance(channel, LastValue)


def _added(given: list[Any], ended_with: list[Any]) -> list[BaseMessage]:
    """Return what models and tools said after the input, which a summary may have replaced."""
    inputs = words.messages_in(given, None)
    ids, unnamed = {message.id for message in inputs}, [m for m in inputs if m.id is None]
    added: list[BaseMessage] = []
    for message in reversed(words.messages_in(ended_with, None)):
        if (message.id and message.id in ids) or message.model_copy(update={"id": None}) in unnamed:
            break
        if isinstance(message, (AIMessage, ToolMessage)):
            added.append(message)
    return added[::-1]


def _identity(message: Any) -> Hashable:
    return getattr(message, "id", None) or id(message)
