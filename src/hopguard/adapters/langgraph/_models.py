"""The hooks on chat models: what an agent's model reads, and what it answers."""

from __future__ import annotations

import operator
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.messages.ai import add_ai_message_chunks

from hopguard.adapters import hosted_tool_names
from hopguard.adapters.langgraph._flow import Node
from hopguard.adapters.langgraph._watch import Member, current_frame

_ROLES = ((HumanMessage, "user"), (SystemMessage, "system"), (ToolMessage, "tool"))
# How the types of tools that run at the provider begin.
_HOSTED = (
    "web_search",
    "web_fetch",
    "file_search",
    "code_interpreter",
    "code_execution",
    "image_generation",
    "mcp",
)


class _Reading:
    """One call of an agent's model."""

    def __init__(self, node: Node, member: Member) -> None:
        self._node = node
        self._member = member
        self.inside = member.agent.inside

    @classmethod
    def here(cls, options: dict[str, Any]) -> _Reading | None:
        frame = current_frame()
        if frame is None or not frame.node.watch.is_current():
            return None
        frame.node.watch.run.check()
        # A model that a tool calls is part of that tool's work.
        member = None if frame.tool else frame.node.reader()
        if member is None:
            return None
        for name in _hosted_tools(options.get("tools") or ()):
            member.agent.cannot_gate(name)
        return cls(frame.node, member)

    def read(self, messages: list[Any]) -> list[Any]:
        # `stream` may call `generate`, and one model another, with what was just restored.
        last = self._node.last_read
        if last and len(last) == len(messages) and all(map(operator.is_, last, messages)):
            return messages
        seen = self._member.agent.read(messages, as_chat=_as_chat, from_chat=_from_chat)
        if seen is not messages:
            self._node.last_read = seen
        return seen

    def read_input(self, model: Any, given: Any) -> Any:
        # Private, but the only way to get the very messages that the model would make of it.
        messages = model._convert_input(given).to_messages()
        seen = self.read(messages)
        return given if seen is messages else seen

    def heard(self, reply: BaseMessage) -> None:
        calls = [(call["name"], call["args"]) for call in getattr(reply, "tool_calls", ())]
        self._member.said, self._member.asks = (str(reply.text), calls), []

    def heard_result(self, result: Any) -> Any:
        for generations in result.generations[-1:]:
            for generation in generations[:1]:
                self.heard(generation.message)
        return result

    def heard_chunks(self, chunks: list[Any]) -> None:
        if chunks:
            whole = not isinstance(chunks[0], AIMessageChunk)
            self.heard(chunks[0] if whole else add_ai_message_chunks(*chunks))


def _generate(
    original: Callable[..., Any], model: Any, /, messages: Any, *args: Any, **kwargs: Any
) -> Any:
    if (call := _Reading.here(kwargs)) is None:
        return original(model, messages, *args, **kwargs)
    with call.inside():
        return call.heard_result(original(model, [*map(call.read, messages)], *args, **kwargs))


async def _agenerate(
    original: Callable[..., Any], model: Any, /, messages: Any, *args: Any, **kwargs: Any
) -> Any:
    if (call := _Reading.here(kwargs)) is None:
        return await original(model, messages, *args, **kwargs)
    with call.inside():
        seen = [*map(call.read, messages)]
        return call.heard_result(await original(model, seen, *args, **kwargs))


def _stream(
    original: Callable[..., Any], model: Any, /, input: Any, *args: Any, **kwargs: Any
) -> Any:
    if (call := _Reading.here(kwargs)) is None:
        return original(model, input, *args, **kwargs)

    def listen(stream: Any) -> Iterator[Any]:
        chunks = []
        with closing(stream):
            for chunk in stream:
                chunks.append(chunk)
                yield chunk
        call.heard_chunks(chunks)

    return listen(original(model, call.read_input(model, input), *args, **kwargs))


def _astream(
    original: Callable[..., Any], model: Any, /, input: Any, *args: Any, **kwargs: Any
) -> Any:
    if (call := _Reading.here(kwargs)) is None:
        return original(model, input, *args, **kwargs)

    async def listen(stream: Any) -> AsyncIterator[Any]:
        chunks = []
        async with aclosing(stream):
            async for chunk in stream:
                chunks.append(chunk)
                yield chunk
        call.heard_chunks(chunks)

    return listen(original(model, call.read_input(model, input), *args, **kwargs))


def _stream_events(
    original: Callable[..., Any], model: Any, /, input: Any, *args: Any, **kwargs: Any
) -> Any:
    """The other versions go through `astream`."""
    if kwargs.get("version") == "v3" and (call := _Reading.here(kwargs)) is not None:
        input = call.read_input(model, input)
    return original(model, input, *args, **kwargs)


def _as_chat(message: BaseMessage) -> dict[str, Any]:
    default = message.role if isinstance(message, ChatMessage) else "assistant"
    role = next((role for kind, role in _ROLES if isinstance(message, kind)), default)
    chat: dict[str, Any] = {"role": role, "content": message.content}
    if isinstance(message, ToolMessage):
        chat["tool_call_id"] = message.tool_call_id
    elif isinstance(message, AIMessage) and (message.tool_calls or message.invalid_tool_calls):
        chat["tool_calls"] = [*message.tool_calls, *message.invalid_tool_calls]
    return chat


def _from_chat(chat: dict[str, Any]) -> BaseMessage:
    return convert_to_messages([chat])[0]


def _hosted_tools(tools: Any) -> Iterator[str]:
    for tool in tools:
        if isinstance(tool, dict) and str(tool.get("type")).startswith(_HOSTED):
            yield from hosted_tool_names(tool)
        elif (
            isinstance(tool, dict)
            and len(tool) == 1
            and isinstance(next(iter(tool.values())), dict)
        ):
            yield from tool  # Gemini's own tools have no type: {"google_search": {}}


HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (BaseChatModel, "generate", _generate),
    (BaseChatModel, "agenerate", _agenerate),
    (BaseChatModel, "stream", _stream),
    (BaseChatModel, "astream", _astream),
    (BaseChatModel, "stream_events", _stream_events),
    (BaseChatModel, "astream_events", _stream_events),
]
