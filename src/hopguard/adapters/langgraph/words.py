"""Finding the user's words in a graph's input."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langgraph.types import Command, Overwrite

from hopguard.adapters import user_turns

PROMPT_KEYS = ("messages", "prompt", "task")
_SAID = (str, list, tuple, BaseMessage)


def turns_in(given: Any, prompt: str | None) -> list[str]:
    """Return what the user says in a graph's input, oldest first."""
    return [turn for message in messages_in(given, prompt) for turn in _as_turn(message)]


def last_turn_in(given: Any) -> str:
    """Return the last thing that the user says in a subgraph's input, which may be a long chat."""
    newest_first = reversed(messages_in(given, None))
    return next((turn for message in newest_first for turn in _as_turn(message)), "")


def _as_turn(message: BaseMessage) -> list[str]:
    """Return the text of a user's message. Any HumanMessage counts, whatever its ``role``."""
    return user_turns(
        [HumanMessage(message.content) if isinstance(message, HumanMessage) else message]
    )


def messages_in(given: Any, prompt: str | None) -> list[BaseMessage]:
    if isinstance(given, Command):
        given = given.update
    if not isinstance(given, _SAID):
        values = (field(given, key) for key in ([prompt] if prompt else PROMPT_KEYS))
        given = next((v for v in values if isinstance(v, (*_SAID, dict, Overwrite)) and v), [])
    if isinstance(given, Overwrite):
        given = given.value
    messages = []
    for item in given if isinstance(given, list) else [given]:
        try:
            messages += [item] if isinstance(item, BaseMessage) else convert_to_messages([item])
        except (ValueError, TypeError, KeyError, NotImplementedError):
            continue  # not a message, so leave it to the graph
    return messages


def extend(earlier: list[str], new: list[str], edited: Callable[[str], str]) -> list[str]:
    """Append the ``new`` turns to the ``earlier`` ones, unless ``new`` already starts with those.

    Some clients resend the whole conversation with each turn, either unchanged or as ``edited``.
    """
    pairs = zip(earlier, new, strict=False)
    resent = len(new) > len(earlier) and all(a == b or edited(a) == edited(b) for a, b in pairs)
    return new if resent else [*earlier, *new]


def ends_with_answer(state: Any) -> bool:
    messages = field(state, "messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, AIMessage) and not last.tool_calls


def field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)
