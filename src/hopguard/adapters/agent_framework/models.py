"""Checks what an agent's model is sent, and what it asks for."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from agent_framework import BaseChatClient, ChatResponse, FunctionTool, Message, ResponseStream

# This import is private: no public name tells the framework's placeholder from a provider's
# conversation ID.
from agent_framework._sessions import is_local_history_conversation_id

from hopguard import Violation
from hopguard.adapters import HostedTool, PatchedCall, hosted_tool_names
from hopguard.adapters.agent_framework.answers import as_model_response
from hopguard.adapters.agent_framework.formats import MESSAGES
from hopguard.adapters.agent_framework.frames import (
    AgentEnding,
    AgentFrameworkFrame,
    AgentFrameworkVisit,
)
from hopguard.adapters.agent_framework.messages import last_text

OWN_CALL = "_hopguard_own_call"
"""Marks an agent's own model calls, as against those of its tools, middleware or summariser."""

# For a client that doesn't name its own options, as none does before 1.26.
_CONTINUATIONS = ("conversation_id", "previous_response_id", "conversation")
# What each session has sent, for a provider that keeps the history.
_sent: WeakKeyDictionary[Any, list[Message]] = WeakKeyDictionary()


def get_response(call: PatchedCall, frame: AgentFrameworkFrame) -> Any:
    extra, changes = call["client_kwargs"] or {}, {}
    if OWN_CALL in extra:
        changes["client_kwargs"] = {key: value for key, value in extra.items() if key != OWN_CALL}
    elif not frame.calls_models_itself:
        return call.proceed()
    visit = frame.in_control(last_text(call["messages"]))
    call.args = (_CheckedChatClient(call.instance, frame, visit), *call.args[1:])
    return call.proceed(**changes)


def held_by_provider(
    client: object, options: Mapping[str, Any], visit: AgentFrameworkVisit
) -> list[Message]:
    """Return the history that the provider has, where only what is new is sent."""
    values = map(options.get, getattr(client, "SERVICE_CONTINUATION_OPTION_NAMES", _CONTINUATIONS))
    if not any(value and not is_local_history_conversation_id(value) for value in values):
        return []
    # An empty message stands for what another process sent.
    return _sent.get(visit.session or visit) or [Message("assistant", [])]


class _CheckedChatClient:
    """Stands in for a client during one call.

    Chat middleware runs before compaction, and what it adds is stored. The abstract method that
    each client implements is the only place after both.
    """

    def __init__(
        self, client: BaseChatClient[Any], frame: AgentFrameworkFrame, visit: AgentFrameworkVisit
    ) -> None:
        self._client = client
        self._state = frame.state
        self._visit = visit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _inner_get_response(
        self, *, messages: Sequence[Message], options: Mapping[str, Any], **call: Any
    ) -> Any:
        tools = options.get("tools") or []
        tools = list(tools) if isinstance(tools, (list, tuple)) else [tools]
        kept = held_by_provider(self._client, options, self._visit)
        try:
            seen, options = self._read(messages, options, tools, kept)
        except Violation:
            if self._visit.ending is None or self._state.run.stopped is None:
                raise
            return self._stand_in(self._visit.ending, messages, options, stream=call["stream"])
        sent = [*kept, *seen]
        result = self._client._inner_get_response(messages=seen, options=options, **call)

        def review(response: ChatResponse[Any]) -> ChatResponse[Any]:
            _sent[self._visit.session or self._visit] = sent  # a call that failed left nothing
            self._review(response)
            return response

        async def reviewed(pending: Awaitable[Any]) -> Any:
            done = await pending
            return done.with_result_hook(review) if call["stream"] else review(done)

        if isinstance(result, ResponseStream):
            return result.with_result_hook(review)
        return reviewed(result)

    def _read(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        tools: list[Any],
        kept: list[Message],
    ) -> tuple[Sequence[Message], Mapping[str, Any]]:
        self._state.see_input([*kept, *messages])
        given, theirs = list(messages), options.get("instructions")
        plain: str | None = theirs if isinstance(theirs, str) else ""
        if not theirs and not kept and given and given[0].role == "system":
            plain = None  # the system prompt is in the list
        seen, instructions = self._visit.agent.before_model(
            given, MESSAGES, instructions=plain, tools=_ungated(tools), kept=kept
        )
        self._state.save_words()
        if instructions and instructions != plain:
            options = {**options, "instructions": _in_their_shape(theirs, instructions)}
        return messages if seen is given else seen, options

    def _review(self, response: ChatResponse[Any]) -> None:
        contents = (content for message in response.messages for content in message.contents)
        calls = [(c.name or "", str(c.arguments)) for c in contents if c.type == "function_call"]
        self._visit.twin_calls = len(set(calls)) < len(calls)
        self._visit.agent.after_model(response.text, [name for name, _ in calls], _tokens(response))

    def _stand_in(
        self,
        ending: AgentEnding,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        *,
        stream: bool,
    ) -> Any:
        answer = self._state.last_answer() if ending.says_answer else None
        ending.reached, conversation_id = True, None
        stores = options.get("store")
        if held_by_provider(self._client, options, self._visit) or (
            self._client.STORES_BY_DEFAULT if stores is None else stores
        ):
            ending.unsent = [*messages, *filter(None, [answer])]
            conversation_id = options.get("conversation_id")
        return as_model_response(answer, stream=stream, conversation_id=conversation_id)


def _tokens(response: ChatResponse[Any]) -> int | None:
    usage = response.usage_details or {}
    parts = (usage.get("input_token_count") or 0) + (usage.get("output_token_count") or 0)
    return usage.get("total_token_count") or parts or None


def _ungated(tools: list[Any]) -> Iterator[HostedTool | Mapping[str, Any]]:
    """Yield the tools that the gate can't see: all but a ``FunctionTool`` with a body."""
    for tool in tools:
        if isinstance(tool, FunctionTool):
            if tool.declaration_only:
                yield HostedTool(tool.name)
            continue
        spec = tool if isinstance(tool, Mapping) else getattr(tool, "__dict__", {})
        yield spec
        # The app itself runs a bare definition of a local kind, such as "function", unseen.
        yield from map(HostedTool, hosted_tool_names(spec))
        if spec is not tool and not hosted_tool_names(spec):
            yield HostedTool(type(tool).__name__)


def _in_their_shape(theirs: Any, instructions: str) -> Any:
    """Add our instructions to the app's, which may be a list of a provider's own blocks."""
    if not theirs or isinstance(theirs, str):
        return instructions
    return [theirs, instructions] if isinstance(theirs, Mapping) else [*theirs, instructions]
