"""Ready-made ``history=`` filters. Each takes a message list and returns a new one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hopguard.core.messages import CALL_LISTS, CALL_PARTS, field, keep_pairs, read_all
from hopguard.core.policy import require

__all__ = ["keep_last", "remove_system", "remove_tools"]


def remove_system(messages: Sequence[Any]) -> list[Any]:
    """Drop system and developer messages."""
    pairs = zip(messages, read_all(messages), strict=True)
    return [item for item, message in pairs if message.role != "system"]


def remove_tools(messages: Sequence[Any]) -> list[Any]:
    """Drop tool calls and their results, and keep what was said beside them."""
    kept = []
    for item, message in zip(messages, read_all(messages), strict=True):
        # OpenAI's API refuses a reasoning item whose call is gone.
        if message.role == "tool" or field(item, "type") == "reasoning":
            continue
        if not message.calls and not message.results:
            kept.append(item)
        elif content := _without_tools(field(item, "content")):
            kept.append(_with_content(item, content))
    return kept


def keep_last(n: int) -> Callable[[Sequence[Any]], list[Any]]:
    """Keep the last ``n`` messages, less any tool result whose call is not among them."""
    require(isinstance(n, int) and n >= 0, "n", "a whole number, 0 or more", n)
    return lambda messages: keep_pairs(messages[-n:] if n else [])


def _without_tools(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [part for part in content if field(part, "type") not in (*CALL_PARTS, "tool_result")]


def _with_content(item: Any, content: Any) -> Any:
    if isinstance(item, Mapping):
        return {**_without_calls(item), "content": content}
    bare = copy.copy(item)
    bare.content = content
    # LangChain wants lists, and keeps a second copy of the calls. OpenAI refuses an empty list.
    langchain = hasattr(bare, "additional_kwargs")
    for key in CALL_LISTS:
        if getattr(bare, key, None):
            setattr(bare, key, [] if langchain else None)
    if langchain:
        bare.additional_kwargs = _without_calls(bare.additional_kwargs)
    return bare


def _without_calls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in CALL_LISTS}
