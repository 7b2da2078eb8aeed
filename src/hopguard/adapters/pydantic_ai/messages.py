"""Pydantic AI's messages, as the chat messages that the guard reads, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from pydantic_ai.messages import (
    CompactionPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextContent,
    TextPart,
    ToolReturnPart,
    UserPromptPart,
)

from hopguard.adapters import AgentRun, HostedTool


class _ChatItem(NamedTuple):
    """One chat message: a whole response, or one part of a request."""

    message: ModelMessage
    part: Any = None


def text_of(content: Any) -> str:
    items = content if isinstance(content, Sequence) and not isinstance(content, str) else [content]
    texts = (item.content if isinstance(item, TextContent) else item for item in items)
    return "\n".join(text for text in texts if isinstance(text, str))


def user_turns(messages: Sequence[ModelMessage]) -> list[str]:
    return [
        text_of(part.content)
        for index, message in enumerate(messages)
        if not _is_from_tools(messages, index)
        for part in message.parts
        if isinstance(part, UserPromptPart)
    ]


def _is_from_tools(messages: Sequence[ModelMessage], index: int) -> bool:
    """Whether a request answers calls in mid-run. A tool's ``content`` is a user part of it."""
    if not index or not any(isinstance(part, ToolReturnPart) for part in messages[index].parts):
        return False
    # The results that end one run are merged with the prompt that starts the next.
    before, after = messages[index - 1], messages[min(index + 1, len(messages) - 1)]
    return before.run_id is not None and before.run_id == after.run_id


def read(
    agent: AgentRun,
    messages: list[ModelMessage],
    instructions: str,
    tools: Iterable[HostedTool | Mapping[str, Any]],
) -> list[ModelMessage]:
    """Return what the model is to get: ``messages`` itself, if nothing has to change."""
    items: list[_ChatItem] = []
    for message in messages:
        parts = message.parts if isinstance(message, ModelRequest) else ()
        items += [_ChatItem(message, part) for part in parts] or [_ChatItem(message)]
    # A provider reads nothing from before its last compaction.
    start = max((index + 1 for index, item in enumerate(items) if _compacts(item)), default=0)
    visible = items[start:]
    seen = agent.before_model(
        visible, tools=tools, instructions=instructions, as_chat=_as_chat, from_chat=_from_chat
    )
    if seen is visible:
        return messages
    groups = groupby([*items[:start], *seen], key=lambda item: id(item.message))
    return [_join(list(group)) for _, group in groups]


def _compacts(item: _ChatItem) -> bool:
    parts = item.message.parts if item.part is None else [item.part]
    return any(isinstance(part, CompactionPart) for part in parts)


def _join(items: list[_ChatItem]) -> ModelMessage:
    message, part = items[0]
    if isinstance(message, ModelResponse) or part is None:
        return message
    return replace(message, parts=[item.part for item in items])


def _as_chat(item: _ChatItem) -> dict[str, Any]:
    message, part = item
    if isinstance(message, ModelResponse):
        calls = [{"id": call.tool_call_id} for call in message.tool_calls]
        return {"role": "assistant", "content": message.text or "", "tool_calls": calls}
    if isinstance(part, UserPromptPart):
        return {"role": "user", "content": text_of(part.content)}
    if isinstance(part, ToolReturnPart):
        return {"role": "tool", "content": text_of(part.content), "tool_call_id": part.tool_call_id}
    return {"role": "system", "content": part.content if isinstance(part, SystemPromptPart) else ""}


def _from_chat(chat: dict[str, Any]) -> _ChatItem:
    if chat["role"] == "assistant":
        return _ChatItem(ModelResponse([TextPart(chat["content"])]))
    make = SystemPromptPart if chat["role"] == "system" else UserPromptPart
    part = make(chat["content"])
    return _ChatItem(ModelRequest([part]), part)
