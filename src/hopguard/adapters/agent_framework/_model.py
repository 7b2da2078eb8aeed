"""Checks what an agent's model is sent, and what it asks for."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from agent_framework import BaseChatClient, ChatResponse, Message, ResponseStream

# Private: no public name tells the framework's placeholder from a provider's conversation ID.
from agent_framework._sessions import is_local_history_conversation_id

from hopguard.adapters.agent_framework._frames import Frame, Visit, current_frame
from hopguard.adapters.agent_framework._messages import as_chat, from_chat, last_text, words_in
from hopguard.adapters.agent_framework._tools import ungated

OWN_CALL = "_hopguard_own_call"
"""Marks an agent's own model calls, as against those of its tools, middleware or summariser."""

_HANDOFF = "handoff_to_"
# The user messages that each session has sent, for a provider that keeps the history.
_sent: WeakKeyDictionary[Any, list[Message]] = WeakKeyDictionary()


def get_response(
    original: Callable[..., Any], client: BaseChatClient[Any], /, messages: Any, **call: Any
) -> Any:
    frame, extra = current_frame(), call.get("client_kwargs") or {}
    if OWN_CALL in extra:
        call["client_kwargs"] = {key: value for key, value in extra.items() if key != OWN_CALL}
    by_executor = frame and frame.executor and not frame.own_agent and frame.is_live
    if frame is None or not (OWN_CALL in extra or by_executor):
        return original(client, messages, **call)
    return original(
        _Checked(client, frame, frame.in_control(last_text(messages))), messages, **call
    )


class _Checked:
    """Stands in for a client during one call.

    Chat middleware runs before compaction, and what it adds is stored. The abstract method that
    each client implements is the only place after both.
    """

    def __init__(self, client: BaseChatClient[Any], frame: Frame, visit: Visit) -> None:
        self._client = client
        self._watch = frame.watch
        self._visit = visit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _inner_get_response(
        self, *, messages: Sequence[Message], options: Mapping[str, Any], **call: Any
    ) -> Any:
        tools = options.get("tools") or []
        tools = list(tools) if isinstance(tools, (list, tuple)) else [tools]
        for name in ungated(tools):
            self._visit.agent.cannot_gate(name)
        seen = self._read(messages, options)
        result = self._client._inner_get_response(messages=seen, options=options, **call)

        def review(response: ChatResponse[Any]) -> ChatResponse[Any]:
            self._review(response, tools)
            return response

        async def reviewed(pending: Awaitable[Any]) -> Any:
            done = await pending
            return done.with_result_hook(review) if call["stream"] else review(done)

        if isinstance(result, ResponseStream):
            return result.with_result_hook(review)
        return reviewed(result)

    def _read(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Sequence[Message]:
        conversation = self._visit.session or self._visit
        sent = _sent.get(conversation, []) if self._continues(options) else []
        whole = [*sent, *messages]
        if (recall := self._watch.on_first_input) is not None:
            self._watch.on_first_input = None
            recall(words_in(whole))
        instructions = str(options.get("instructions") or "")
        seen = self._visit.agent.read(
            whole, instructions=instructions, as_chat=as_chat, from_chat=from_chat
        )
        if seen is whole:
            result = messages
        elif self._continues(options):
            result = _with_news(messages, seen, {m.text for m in whole if m.role == "user"})
        else:
            result = seen
        _sent[conversation] = [*sent, *(m for m in result if m.role == "user")]
        return result

    def _continues(self, options: Mapping[str, Any]) -> bool:
        """Whether the provider has the history, so that only what is new is sent."""
        values = map(options.get, self._client.SERVICE_CONTINUATION_OPTION_NAMES)
        return any(value and not is_local_history_conversation_id(value) for value in values)

    def _review(self, response: ChatResponse[Any], tools: list[Any]) -> None:
        contents = (content for message in response.messages for content in message.contents)
        calls = [(c.name or "", str(c.arguments)) for c in contents if c.type == "function_call"]
        self._visit.twin_calls = len(set(calls)) < len(calls)
        if not self._visit.can_hand_off:
            return
        names = [getattr(tool, "name", "") for tool in tools]
        receivers = [name.removeprefix(_HANDOFF) for name in names if name.startswith(_HANDOFF)]
        for name, _ in calls:
            if name.startswith(_HANDOFF) and name not in names:
                receiver = name.removeprefix(_HANDOFF)
                self._visit.agent.hand_off(receiver, reachable=receivers, reason=response.text)


def _with_news(messages: Sequence[Message], seen: list[Message], known: set[str]) -> list[Message]:
    """Add what the provider lacks. Nothing may come between a tool call and its result."""
    news = [m for m in seen if m.role == "user" and m.text not in known]
    at = max((i + 1 for i, m in enumerate(messages) if m.role == "tool"), default=0)
    return [*messages[:at], *news, *messages[at:]]
