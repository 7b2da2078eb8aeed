"""Reading chat messages of the common shapes, and placing the user's words among them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, SupportsIndex

from hopguard.core.verbatim import find

_ROLES = {
    "user": "user",
    "human": "user",
    "HumanMessageChunk": "user",
    "SystemMessageChunk": "system",
    "system": "system",
    "developer": "system",
    "tool": "tool",
    "function": "tool",
}
# Where a message may hold tool calls: its own lists, and the types of its content's parts.
CALL_LISTS = ("tool_calls", "invalid_tool_calls", "tool_call_chunks")
CALL_PARTS = ("tool_use", "tool_call", "invalid_tool_call", "tool_call_chunk", "function_call")


class Message(NamedTuple):
    """What the checks need to know of one message."""

    role: str  # user, system, assistant or tool
    text: str
    calls: tuple[Any, ...] = ()  # IDs of the tool calls that it makes
    results: tuple[Any, ...] = ()  # IDs of the tool calls that it answers


def field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def read(item: Any) -> Message | None:
    """Read an OpenAI, Anthropic or LangChain message. ``None`` means that it is no message."""
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        item = {"role": item[0], "content": item[1]}
    label = field(item, "role") or field(item, "type")
    if not isinstance(label, str):
        return None
    if (call_id := field(item, "call_id")) is not None:  # an item of OpenAI's Responses API
        if label.endswith("_output"):
            return Message("tool", "", results=(call_id,))
        return Message("assistant", "", calls=(call_id,))
    calls = [field(call, "id") for key in CALL_LISTS for call in field(item, key) or ()]
    results = [answered] if (answered := field(item, "tool_call_id")) is not None else []
    content = field(item, "content") or field(item, "parts")
    texts = []
    for part in content if isinstance(content, (list, tuple)) else [content]:
        text = part if isinstance(part, str) else field(part, "text")
        if isinstance(text, str):
            texts.append(text)
        elif field(part, "type") in CALL_PARTS:
            calls.append(field(part, "call_id") or field(part, "id"))
        elif field(part, "type") == "tool_result":
            results.append(field(part, "tool_use_id"))
        else:
            calls += _keyed(part, "function_call", "functionCall", "toolUse")
            results += _keyed(part, "function_response", "functionResponse", "toolResult")
    return Message(_ROLES.get(label, "assistant"), "\n".join(texts), tuple(calls), tuple(results))


def _keyed(part: Any, *keys: str) -> list[Any]:
    """Read a part of Gemini's or Bedrock's, which holds a call or a result under its own key."""
    found = filter(None, (field(part, key) for key in keys))
    return [field(it, "toolUseId") or field(it, "id") or field(it, "name") for it in found]


def read_all(items: Iterable[Any]) -> list[Message]:
    """Read a list in which an item that is no message holds nobody's words."""
    return [read(item) or Message("assistant", "") for item in items]


def user_turns(prompt: Any) -> list[str]:
    """Return what the user said in a string or a message list, oldest first."""
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, (list, tuple)):
        return []
    # A last turn with no text, such as a picture, is still the last turn.
    return [m.text for m in read_all(prompt) if m.role == "user" and (m.text or not m.results)]


def user_message_like(items: Sequence[Any]) -> Callable[[str], Any]:
    """Return a maker of user messages in the shape that ``items`` use."""
    model = next((i for i in items if (m := read(i)) and m.role == "user"), None)
    sample = items[0] if model is None and items else model
    if isinstance(sample, tuple):
        return lambda text: ("user", text)
    if isinstance(sample, Mapping) and "parts" in sample:
        return lambda text: {"role": "user", "parts": [{"text": text}]}
    # LangChain goes by a message's class, and would take a `role` as a stray extra field.
    langchain = sys.modules.get("langchain_core.messages")
    if langchain is not None and isinstance(sample, langchain.BaseMessage):
        return lambda text: langchain.HumanMessage(text)

    def make(text: str) -> Any:
        if sample is not None and not isinstance(sample, Mapping):
            for fields in ({"role": "user", "content": text}, {"content": text}):
                try:
                    made = type(sample)(**fields)
                except (TypeError, ValueError):
                    continue
                if read(made) == Message("user", text):
                    return made
        return {"role": "user", "content": text}

    return make


def locate(words: Sequence[str], messages: Sequence[Message]) -> list[int]:
    """Return the index of the user message that holds each of ``words``, or -1.

    Other roles don't count: an assistant's "yes or no?" is not the user's "yes".
    """
    said = {index: m.text for index, m in enumerate(messages) if m.role == "user"}
    exact: dict[str, list[int]] = {}
    for index in reversed(said):
        exact.setdefault(said[index], []).append(index)
    places, cursor = [], 0
    for text in words:
        if whole := exact.get(text):
            at = whole.pop() if len(whole) > 1 else whole[0]
        else:
            # Turns mostly stand in order, so the search starts at the last one found.
            order = chain(range(cursor, len(messages)), range(cursor))
            at = next(
                (i for i in order if text in said.get(i, "") and find(text, said[i]) >= 0), -1
            )
        places.append(at)
        cursor = max(at, cursor)
    return places


def insertions(
    messages: Sequence[Message], words: Sequence[str], places: Sequence[int], constraints: str
) -> list[tuple[int, str]]:
    """Say before which message each missing text goes.

    Only the head of the list and the start of a user's turn are used, which keeps the chronology
    and never parts a tool call from its result.
    """
    end = len(messages)
    answered = {call for message in messages for call in message.results}
    for index in reversed(range(end)):
        if not messages[index].calls and not messages[index].results:
            break
        if not answered.issuperset(messages[index].calls):
            end = index  # the receiver has yet to append this call's result
    head = next((i for i, m in enumerate(messages) if m.role != "system"), end)
    inserts, cursor = [], head
    for text, at in zip(words, places, strict=True):
        if at < 0:
            inserts.append((cursor, text))
        elif at >= cursor:
            turns = (i for i in range(at + 1, end) if _opens_turn(messages[i]))
            cursor = next(turns, end)
    if constraints:
        # Where the request is in place, the last message must stay the last.
        inserts.append((cursor if words and places[-1] < 0 else head, constraints))
    return inserts


def _opens_turn(message: Message) -> bool:
    return message.role == "user" and not message.results


def insert(
    items: Sequence[Any], inserts: Sequence[tuple[int, str]], make: Callable[[str], Any]
) -> list[Any]:
    merged: list[Any] = []
    done = 0
    for index, text in sorted(inserts, key=lambda pair: pair[0]):
        merged += items[done:index]
        merged.append(make(text))
        done = index
    return [*merged, *items[done:]]


def keep_pairs(items: Sequence[Any]) -> list[Any]:
    """Drop each tool result whose call is gone: model APIs refuse such a list."""
    called: set[Any] = set()
    kept = []
    for item, message in zip(items, read_all(items), strict=True):
        if called.issuperset(message.results):
            called.update(message.calls)
            kept.append(item)
    return kept


class Relay(list[Any]):
    """A restored copy of a message list. What the agent adds also reaches the caller's list."""

    def __init__(self, items: Iterable[Any], source: list[Any]) -> None:
        super().__init__(items)
        # Relays of relays share one flat list, so that a long chain can't overflow the stack.
        self._targets: list[list[Any]] = [source, *getattr(source, "_targets", ())]

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        added = list(items)
        super().extend(added)
        for target in self._targets:
            if isinstance(target, Relay):
                list.extend(target, added)
            else:
                target.extend(added)

    def __iadd__(self, items: Iterable[Any]) -> Relay:  # type: ignore[misc]
        self.extend(items)
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (list(self),)
