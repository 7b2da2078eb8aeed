"""The hooks on chat models: what an agent's model reads, and what it answers."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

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
from langchain_core.runnables import Runnable
from pydantic import BaseModel

from hopguard.adapters import HostedTool, PatchedCall, arelay, relay
from hopguard.adapters.langgraph.agents import LangGraphFrame, NodeRun, Place
from hopguard.adapters.langgraph.state import GraphAgent

_ROLES = ((HumanMessage, "user"), (SystemMessage, "system"), (ToolMessage, "tool"))


class _ChatModelCall:
    """One call of an agent's model."""

    def __init__(self, node: NodeRun, member: GraphAgent, tools: Any) -> None:
        self._node = node
        self._member = member
        self._tools = tools
        self.inside = member.agent.inside

    @classmethod
    def of(cls, call: PatchedCall, frame: Place) -> _ChatModelCall | None:
        if not (isinstance(frame, LangGraphFrame) and frame.node.state.is_current()):
            return None
        frame.node.state.run.check()
        # A model that a tool calls is part of that tool's work.
        member = None if frame.tool else frame.node.reader()
        return None if member is None else cls(frame.node, member, call.kwargs.get("tools"))

    def read(self, messages: list[Any]) -> list[Any]:
        # `stream` may call `generate`, and one model another, with what was just restored.
        last, agent, tools = self._node.last_read, self._member.agent, _offered(self._tools)
        if last and len(last) == len(messages) and all(map(operator.is_, last, messages)):
            agent.check_tools(tools)
            return messages
        seen = agent.before_model(messages, tools=tools, as_chat=_as_chat, from_chat=_from_chat)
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

    @contextmanager
    def hearing(self, chunks: list[Any]) -> Iterator[None]:
        """Take ``chunks`` for the reply, once the stream that fills them has ended."""
        yield
        if chunks:
            whole = not isinstance(chunks[0], AIMessageChunk)
            self.heard(chunks[0] if whole else add_ai_message_chunks(*chunks))


def generate(call: PatchedCall, here: Place) -> Any:
    if (asked := _ChatModelCall.of(call, here)) is None:
        return call.proceed()
    with asked.inside():
        return asked.heard_result(call.proceed(messages=[*map(asked.read, call["messages"])]))


async def agenerate(call: PatchedCall, here: Place) -> Any:
    if (asked := _ChatModelCall.of(call, here)) is None:
        return await call.proceed()
    with asked.inside():
        return asked.heard_result(await call.proceed(messages=[*map(asked.read, call["messages"])]))


def stream(call: PatchedCall, here: Place) -> Any:
    return _listen(relay, call, here)


def astream(call: PatchedCall, here: Place) -> Any:
    return _listen(arelay, call, here)


def _listen(follow: Any, call: PatchedCall, here: Place) -> Any:
    if (asked := _ChatModelCall.of(call, here)) is None:
        return call.proceed()
    chunks: list[Any] = []
    reply = call.proceed(input=asked.read_input(call.instance, call["input"]))
    return follow(reply, whole=asked.hearing(chunks), each=chunks.append)


def stream_events(call: PatchedCall, here: Place) -> Any:
    """The other versions go through `astream`."""
    if call["version"] != "v3" or (asked := _ChatModelCall.of(call, here)) is None:
        return call.proceed()
    return call.proceed(input=asked.read_input(call.instance, call["input"]))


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


def _offered(tools: Any) -> Iterator[HostedTool | Mapping[str, Any]]:
    """Leave out what LangChain makes a function of: a tool, a callable or a JSON Schema."""
    for tool in [tools] if isinstance(tools, (str, Mapping, BaseModel)) else tools or ():
        if isinstance(tool, Mapping):
            if tool.get("type") != "object":
                yield tool
        elif isinstance(tool, Runnable) or callable(tool):
            continue
        elif isinstance(tool, BaseModel):  # a definition in the classes of a provider's SDK
            yield tool.model_dump(exclude_none=True)
        elif to_dict := getattr(type(tool), "to_dict", None):  # or as a protocol buffer
            yield to_dict(tool)
        else:
            name = tool if isinstance(tool, str) else getattr(tool, "name", type(tool).__name__)
            yield HostedTool(str(name))
