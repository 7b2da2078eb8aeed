"""The hooks on chat models: what an agent's model reads, and what it answers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables.config import ensure_config, merge_configs

from hopguard.adapters import PatchedCall, arelay, relay
from hopguard.adapters.langgraph import providers
from hopguard.adapters.langgraph.agents import FRAMES, LangGraphFrame, ModelRead, Place
from hopguard.adapters.langgraph.messages import MESSAGES
from hopguard.adapters.langgraph.state import GraphAgent


class _ChatModelCall:
    """One call of an agent's model."""

    def __init__(self, frame: LangGraphFrame, member: GraphAgent, call: PatchedCall) -> None:
        self._frame = frame
        self._node = frame.node
        self._member = member
        self._call = call
        self._options = providers.options_of(call.instance, call.kwargs)
        self._chained = providers.continues_responses(call.instance)
        self._changes: dict[str, Any] = {}
        self._sent: list[Any] | None = None  # the history that the provider will store, if any
        self._reading = frame.in_model
        self._is_inner = False  # if true, an enclosing model call reports the reply

    @classmethod
    def of(cls, call: PatchedCall, frame: Place) -> _ChatModelCall | None:
        if not (isinstance(frame, LangGraphFrame) and frame.node.state.is_current()):
            return None
        frame.node.state.run.check()
        # A model that a tool calls is part of that tool's work.
        member = None if frame.tool else frame.node.reader()
        if member is None:
            return None
        asked = cls(frame, member, call)
        if frame.in_middleware:
            member.agent.check_tools(providers.offered(asked._options))
            return None
        return asked

    def inside(self) -> AbstractContextManager[None]:
        return self._member.agent.inside()

    def in_model(self) -> AbstractContextManager[None]:
        return FRAMES.at(self._frame._replace(in_model=self._reading))

    def with_lists(self) -> dict[str, Any]:
        """Return the arguments to change, in a call that takes ``messages``."""
        return {"messages": [*map(self._read, self._call["messages"])], **self._changes}

    def with_input(self) -> dict[str, Any]:
        # `_convert_input` is private, but nothing else gives the exact messages the model reads.
        given = self._call["input"]
        messages = self._call.instance._convert_input(given).to_messages()
        seen = self._read(messages)
        return {"input": given if seen is messages else seen, **self._changes}

    def _read(self, messages: list[Any]) -> list[Any]:
        node, agent, tools = self._node, self._member.agent, providers.offered(self._options)
        # Don't report the same messages twice: `stream` may call `generate`, and one model may call
        # another.
        outer = self._frame.in_model
        if outer is not None and messages == outer.seen:
            self._is_inner = True
            if outer.chained or not self._chained:
                agent.check_tools(tools)
                return messages
            messages = outer.given
        elif node.level.prebuilt and node.label == "agent":  # its `prompt` may be a function
            agent.before_hooks(node.given, MESSAGES).finish(messages, may_summarise=True)
        if self._chained:
            seen = self._continue(messages, tools)
        else:
            seen = agent.before_model(messages, MESSAGES, tools=tools).messages
        self._reading = ModelRead(messages, seen, self._chained)
        return seen

    def _continue(self, messages: list[Any], tools: providers.Offered) -> list[Any]:
        """Return the messages to send to a model that continues a response stored at its provider.

        The provider carries everything over to the next call except ``instructions``. So the
        constraints go there, where copies of them can't pile up.
        """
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
        calls = getattr(reply, "tool_calls", ())
        self._member.heard(str(reply.text), calls)
        if not self._is_inner:
            tokens = (getattr(reply, "usage_metadata", None) or {}).get("total_tokens")
            self._member.agent.after_model(
                str(reply.text), [call["name"] for call in calls], tokens
            )
        if self._sent is not None and (response := providers.response_id(reply)):
            self._node.state.sent[response] = self._sent

    def heard_result(self, result: Any) -> Any:
        for generations in result.generations:
            for generation in generations[:1]:
                self.heard(generation.message)
        return result

    @contextmanager
    def hearing(self, chunks: list[Any]) -> Iterator[None]:
        """Report ``chunks`` as the model's reply, once the stream that fills the list has ended."""
        yield
        if chunks:
            whole = not isinstance(chunks[0], AIMessageChunk)
            self.heard(chunks[0] if whole else add_ai_message_chunks(*chunks))


class _ReplyListener(BaseCallbackHandler):
    run_inline = True

    def __init__(self, asked: _ChatModelCall) -> None:
        self._asked = asked

    def on_llm_end(self, response: Any, **_: Any) -> None:
        self._asked.heard_result(response)


def generate(call: PatchedCall, here: Place) -> Any:
    if (asked := _ChatModelCall.of(call, here)) is None:
        return call.proceed()
    with asked.inside():
        changes = asked.with_lists()
        with asked.in_model():
            return asked.heard_result(call.proceed(**changes))


async def agenerate(call: PatchedCall, here: Place) -> Any:
    if (asked := _ChatModelCall.of(call, here)) is None:
        return await call.proceed()
    with asked.inside():
        changes = asked.with_lists()
        with asked.in_model():
            return asked.heard_result(await call.proceed(**changes))


def stream(call: PatchedCall, here: Place) -> Any:
    return _listen(relay, call, here)


def astream(call: PatchedCall, here: Place) -> Any:
    return _listen(arelay, call, here)


def _listen(follow: Any, call: PatchedCall, here: Place) -> Any:
    if (asked := _ChatModelCall.of(call, here)) is None:
        return call.proceed()
    chunks: list[Any] = []
    reply = call.proceed(**asked.with_input())
    return follow(reply, step=asked.in_model, whole=asked.hearing(chunks), each=chunks.append)


def stream_events(call: PatchedCall, here: Place) -> Any:
    """Guard a model's v3 event stream. The other versions go through `astream`."""
    if call["version"] != "v3" or (asked := _ChatModelCall.of(call, here)) is None:
        return call.proceed()
    config = merge_configs(ensure_config(call["config"]), {"callbacks": [_ReplyListener(asked)]})
    return call.proceed(config=config, **asked.with_input())
