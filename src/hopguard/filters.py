"""Ready-made ``history=`` filters. Each takes a message list and returns a new one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hopguard.core import history
from hopguard.core.formats.detect import ANY_FORMAT, format_of
from hopguard.core.messages import read_all
from hopguard.core.options import require

__all__ = ["keep_last", "remove_system", "remove_tools"]


def remove_system(messages: Sequence[Any]) -> list[Any]:
    """Return the messages without any system or developer message."""
    pairs = zip(messages, read_all(messages), strict=True)
    return [item for item, message in pairs if message.role != "system"]


def remove_tools(messages: Sequence[Any]) -> list[Any]:
    """Return the messages without tool calls and their results. Text beside a call is kept."""
    kept = []
    for item, message in zip(messages, read_all(messages), strict=True):
        if not (message.calls or message.results or message.role == "tool"):
            kept.append(item)
        elif (said := format_of(item).without_tools(item)) is not None:
            kept.append(said)
    return history.keep_reasoning(messages, kept, ANY_FORMAT)


def keep_last(n: int) -> Callable[[Sequence[Any]], list[Any]]:
    """Return a filter that keeps the system prompt and the last ``n`` messages.

    The filter also drops a tool result whose call was cut off.

    Raises:
        ConfigurationError: ``n`` isn't a whole number, 0 or more.
    """
    require(isinstance(n, int) and n >= 0, "n", "a whole number, 0 or more", n)

    def keep(messages: Sequence[Any]) -> list[Any]:
        chat = read_all(messages)
        system = next((i for i, m in enumerate(chat) if m.role != "system"), len(chat))
        start = max(len(chat) - n, system)
        while n and start > system and chat[start - 1].kind == "reasoning":
            start -= 1  # it belongs to the item after it
        kept = history.keep_pairs([*messages[:system], *messages[start:]], ANY_FORMAT, set())
        return history.keep_reasoning(messages, kept, ANY_FORMAT)

    return keep
