"""Converting Pydantic AI's messages to the list of items that the guard reads, and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from itertools import groupby
from typing import Any, NamedTuple

from pydantic_ai.messages import (
    CachePoint,
    CompactionPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextContent,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from hopguard.adapters.formats import ChatMessage, MessageFormat, Part, replaced


class PydanticItem(NamedTuple):
    """One chat message: a whole response, or one part of a request."""

    message: ModelMessage | None  # None for a new part, which goes in its neighbour's request
    part: Any = None
    from_tools: bool = False


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    items = content if isinstance(content, Sequence) else [content]
    texts = (item.content if isinstance(item, TextContent) else item for item in items)
    return "\n".join(text for text in texts if isinstance(text, str))


def user_turns(messages: Sequence[ModelMessage]) -> list[str]:
    return [
        text_of(item.part.content)
        for item in split(messages)
        if isinstance(item.part, UserPromptPart) and not item.from_tools
    ]


def split(messages: Sequence[ModelMessage]) -> list[PydanticItem]:
    items: list[PydanticItem] = []
    for index, message in enumerate(messages):
        if isinstance(message, ModelRequest) and message.parts:
            from_tools = _is_from_tools(messages, index)
            for part in message.parts:
                items.append(PydanticItem(message, part, from_tools))
        else:
            items.append(PydanticItem(message))
    return items


def join(items: Sequence[PydanticItem]) -> list[ModelMessage]:
    """Undo `split`. A request is copied only if its parts have changed."""
    placed = list(items)
    for index in reversed(range(len(placed))):
        if placed[index].message is None:
            beside = (*placed[index + 1 : index + 2], *placed[max(index - 1, 0) : index])
            requests = (one.message for one in beside if isinstance(one.message, ModelRequest))
            placed[index] = placed[index]._replace(message=next(requests, ModelRequest([])))
    joined: list[ModelMessage] = []
    for _, found in groupby(placed, key=lambda item: id(item.message)):
        group = list(found)
        message, parts = group[0].message, [item.part for item in group if item.part is not None]
        if isinstance(message, ModelRequest) and list(map(id, parts)) != [*map(id, message.parts)]:
            message = replace(message, parts=parts)
        assert message is not None
        joined.append(message)
    return joined


def compacts(item: PydanticItem) -> bool:
    if isinstance(item.message, ModelResponse):
        return any(isinstance(part, CompactionPart) for part in item.message.parts)
    return isinstance(item.part, CompactionPart)


def _is_from_tools(messages: Sequence[ModelMessage], index: int) -> bool:
    """Whether a `ModelRequest` holds tool results from the middle of a run.

    A user part in such a request is a tool's ``content``, not something that the user said.
    """
    if not index or not any(isinstance(part, ToolReturnPart) for part in messages[index].parts):
        return False
    # The results that end one run are merged with the prompt that starts the next.
    before, after = messages[index - 1], messages[min(index + 1, len(messages) - 1)]
    return before.run_id is not None and before.run_id == after.run_id


class PydanticItems(MessageFormat):
    """The message format for a `PydanticItem`. It keeps state, so make one for each run."""

    def __init__(self) -> None:
        # New parts all get this timestamp. They must be the same in each model call, or OpenAI's
        # chain of responses would break.
        self._started = datetime.now(timezone.utc)
        # The original calls and results, by ID. A history filter sees only the ID of each, and may
        # return a copy.
        self._calls: dict[str, ToolCallPart] = {}
        self._results: dict[str, PydanticItem] = {}

    def read(self, item: PydanticItem) -> ChatMessage:
        message, part, from_tools = item
        if isinstance(message, ModelResponse):
            calls = tuple(call.tool_call_id for call in message.tool_calls)
            chat = ChatMessage("assistant", message.text or "", calls)
        elif (role := self.role(item)) == "tool":
            chat = ChatMessage(role, text_of(part.content), results=(part.tool_call_id,))
        elif isinstance(part, (UserPromptPart, SystemPromptPart)):
            chat = ChatMessage(role, text_of(part.content))
            chat = chat._replace(kind="quote") if from_tools else chat
        else:
            chat = ChatMessage(role, "", kind="item")
        return chat._replace(kind="compaction") if compacts(item) else chat

    def role(self, item: PydanticItem) -> str:
        if isinstance(item.message, ModelResponse):
            return "assistant"
        if isinstance(item.part, UserPromptPart):
            return "user"
        return "tool" if isinstance(item.part, ToolReturnPart) else "system"

    def parts(self, item: PydanticItem) -> list[Any]:
        if isinstance(item.message, ModelResponse):
            return list(item.message.parts)
        if not isinstance(item.part, (UserPromptPart, SystemPromptPart)):
            return []
        content = item.part.content
        return [content] if isinstance(content, str) else list(content)

    def read_part(self, part: Any) -> Part:
        if isinstance(part, (str, TextContent, TextPart)):
            return "text", part if isinstance(part, str) else part.content
        if isinstance(part, ToolCallPart):
            return "call", part.tool_call_id
        if isinstance(part, ThinkingPart):
            return "thought", None
        other = isinstance(part, CachePoint) or hasattr(part, "part_kind")
        return "other" if other else "attachment", None

    def with_parts(self, item: PydanticItem, parts: list[Any]) -> PydanticItem:
        if isinstance(item.message, ModelResponse):
            return PydanticItem(replace(item.message, parts=parts))
        plain = isinstance(item.part.content, str) and all(isinstance(p, str) for p in parts)
        content = "\n\n".join(filter(None, parts)) if plain else parts
        return item._replace(part=replaced(item.part, content=content))

    def with_part_text(self, part: Any, text: str) -> Any:
        return replaced(part, content=text)

    def user(self, text: str, like: Any = None) -> PydanticItem:
        return PydanticItem(None, UserPromptPart(text, timestamp=self._started))

    def as_chat(self, item: PydanticItem) -> dict[str, Any]:
        read = self.read(item)
        chat: dict[str, Any] = {"role": read.role, "content": read.text}
        if isinstance(item.message, ModelResponse):
            self._calls.update(zip(read.calls, item.message.tool_calls, strict=True))
            chat["tool_calls"] = [{"id": call} for call in read.calls]
        for call in read.results:
            self._results[call], chat["tool_call_id"] = item, call
        return chat

    def from_chat(self, chat: dict[str, Any]) -> PydanticItem:
        text = chat.get("content") or ""
        if not isinstance(text, str):
            text = text_of([part if isinstance(part, str) else part.get("text") for part in text])
        if chat["role"] == "assistant":
            calls = (self._calls.get(call["id"]) for call in chat.get("tool_calls") or ())
            parts: list[Any] = [*([TextPart(text)] if text else []), *filter(None, calls)]
            return PydanticItem(ModelResponse(parts, timestamp=self._started))
        if result := self._results.get(chat.get("tool_call_id", "")):
            same = text == text_of(result.part.content)
            return result if same else result._replace(part=replaced(result.part, content=text))
        if chat["role"] == "system":
            return PydanticItem(None, SystemPromptPart(text, timestamp=self._started))
        return self.user(text)
