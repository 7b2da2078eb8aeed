"""Finding the user's words in a graph's input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langgraph.types import Command, Overwrite

from hopguard.adapters import user_turns

PROMPT_KEYS = ("messages", "prompt", "task")
_SAID = (str, list, tuple, BaseMessage)


def turns_in(given: Any, prompt: str | None) -> list[str]:
    """Return what the user says in a graph's input, oldest first."""
    if isinstance(given, Command):
        given = given.update
    if not isinstance(given, _SAID):
        values = (_field(given, key) for key in ([prompt] if prompt else PROMPT_KEYS))
        given = next((v for v in values if isinstance(v, (*_SAID, dict, Overwrite)) and v), [])
    if isinstance(given, Overwrite):
        given = given.value
    turns = []
    for item in given if isinstance(given, list) else [given]:
        try:
            (message,) = convert_to_messages([item])
        except (ValueError, TypeError, KeyError, NotImplementedError):
            continue  # no message: what to make of it is up to the graph
        if isinstance(message, HumanMessage):
            message = HumanMessage(message.content)
        turns += user_turns([message])
    return turns


def extend(earlier: list[str], new: list[str]) -> list[str]:
    """Some clients send the whole conversation with each turn."""
    resent = len(new) > len(earlier) and new[: len(earlier)] == earlier
    return new if resent else [*earlier, *new]


def ends_with_answer(state: Any) -> bool:
    messages = _field(state, "messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, AIMessage) and not last.tool_calls


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)
