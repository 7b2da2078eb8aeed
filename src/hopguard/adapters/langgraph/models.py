"""The hooks on chat models: what an agent's model reads, and what it answers."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks

from hopguard.adapters import PatchedCall, arelay, relay
from hopguard.adapters.langgraph import providers
from hopguard.adapters.langgraph.agents import LangGraphFrame, LastRead, NodeRun, Place
from hopguard.adapters.langgraph.messages import MESSAGES
from hopguard.adapters.langgraph.state import GraphAgent


class _ChatModelCall:
    """One call of an agent's model."""

    def __init__(self, node: NodeRun, member: GraphAgent, call: PatchedCall) -> None:
        self._node = node
        self._member = member
        self._call = call
        self._options = providers.options_of(call.instance, call.kwargs)
        self._chained = providers.continues_responses(call.instance)
        self._changes: dict[str, Any] = {}
        self._sent: list[Any] | None = None  # all that the provider will keep, if it keeps any
        self.inside = member.agent.inside

    @classmethod
    def of(cls, call: PatchedCall, frame: Place) -> _ChatModelCall | None:
        if not (isinstance(frame, LangGraphFrame) and frame.node.state.is_current()):
            return None
        frame.node.state.run.check()
        # A model that a tool calls is part of that tool's work.
        member = None if frame.tool else frame.node.reader()
        if member is None:
            return None
        asked = cls(frame.node, member, call)
        if frame.in_middleware:
            member.agent.check_tools(providers.offered(asked._options))
            return None
        return asked

    def proceed_with_lists(self) -> Any:
        lists = [*map(self._read, self._call["messages"])]
        return self._call.proceed(messages=lists, **self._changes)

    def proceed_with_input(self) -> Any:
        # Private, but the only way to get the very messages that the model would make of it.
        given = self._call["input"]
        messages = self._call.instance._convert_input(given).to_messages()
        seen = self._read(messages)
        return self._call.proceed(input=given if seen is messages else seen, **self._changes)

    def _read(self, messages: list[Any]) -> list[Any]:
        node, agent, tools = self._node, self._member.agent, providers.offered(self._options)
        # `stream` may call `generate`, and one model another, with what was just restored.
        if (last := node.last_read) and _same(last.seen, messages):
            if last.chained or not self._chained:
                agent.check_tools(tools)
                return messages
            messages = last.given
        elif node.level.prebuilt and node.label == "agent":  # its `prompt` may be a function
            agent.before_hooks(node.given, MESSAGES).finish(messages, may_summarise=True)
        if self._chained:
            seen = self._continue(messages, tools)
        else:
            seen = agent.before_model(messages, MESSAGES, tools=tools).messages
        if not _same(seen, messages):
            node.last_read = LastRead(messages, seen, self._chained)
        return seen

    def _continue(self, messages: list[Any], tools: providers.Offered) -> list[Any]:
        """The provider carries on all but ``instructions``, so there constraints never pile up."""
        count = providers.count_kept(messages)
        kept = head = messages[:count]
        if head and (sent := self._node.state.sent.get(providers.response_id(head[-1]) or "")):
            kept = [*sent, head[-1]]
        theirs = self._options.get("instructions") or ""
        seen = self._member.agent.before_model(
            messages[count:], MESSAGES, instructions=theirs, tools=tools, kept=kept
        )
        if seen.instructions != theirs:
            self._changes["instructions"] = seen.instructions
        self._sent = [*kept, *seen.messages]
        return [*head, *seen.messages]

    def heard(self, reply: BaseMessage) -> None:
        calls = [(call["name"], call["args"]) for call in getattr(reply, "tool_calls", ())]
        self._member.said, self._member.asks = (str(reply.text), calls), []
        if self._sent is not None and (response := providers.response_id(reply)):
            self._node.state.sent[response] = self._sent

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
        return asked.heard_result(asked.proceed_with_lists())


async def agenerate(call: PatchedCall, here: Place) -> Any:
    if (asked := _ChatModelCall.of(call, here)) is None:
        return await call.proceed()
    with asked.inside():
        return asked.heard_result(await asked.proceed_with_lists())


def stream(call: PatchedCall, here: Place) -> Any:
    return _listen(relay, call, here)


def astream(call: PatchedCall, here: Place) -> Any:
    return _listen(arelay, call, here)


def _listen(follow: Any, call: PatchedCall, here: Place) -> Any:
    if (asked := _ChatModelCall.of(call, here)) is None:
        return call.proceed()
    chunks: list[Any] = []
    reply = asked.proceed_with_input()
    return follow(reply, whole=asked.hearing(chunks), each=chunks.append)


def stream_events(call: PatchedCall, here: Place) -> Any:
    """The other versions go through `astream`."""
    if call["version"] != "v3" or (asked := _ChatModelCall.of(call, here)) is None:
        return call.proceed()
    return asked.proceed_with_input()


def _same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))
