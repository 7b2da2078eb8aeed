"""A hook that edits an agent's messages by returning an update, which the graph stores."""

from __future__ import annotations

import dataclasses
import uuid
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage, convert_to_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite

from hopguard.adapters import AgentRun
from hopguard.adapters.formats import replaced
from hopguard.adapters.langgraph import words
from hopguard.adapters.langgraph.messages import MESSAGES

_FOR_ONE_CALL = "llm_input_messages"  # what a `pre_model_hook` returns in place of an edit


class StateHookPass:
    """One call of a hook. Pass ``self.state`` to the hook, and the hook's update to `finish`."""

    def __init__(self, agent: AgentRun, state: Any) -> None:
        theirs = words.field(state, "messages") or []
        self._hooks = agent.before_hooks(theirs, MESSAGES)
        self.state, self._shown = state, theirs
        self._ours: set[str | None] = set()
        self._doubled = False
        if len(self._hooks.messages) > len(theirs):
            self._shown, known = self._hooks.messages, set(map(id, theirs))
            for message in (m for m in self._shown if id(m) not in known):
                message.id = str(uuid.uuid4())
                self._ours.add(message.id)
            # Guardrails and trimmers read `messages[0]` as the task, and other hooks read the last
            # message. So if a restored turn came first, show the app's first message before it too.
            if theirs and self._shown[0] is not theirs[0]:
                self._shown, self._doubled = [theirs[0], *self._shown], True
            self.state = replaced(state, messages=self._shown)

    def finish(self, update: Any) -> Any:
        """Record the hook's edits, and return its update without the messages the guard added."""
        if isinstance(update, Command):
            return dataclasses.replace(update, update=self.finish(update.update))
        given = update if isinstance(update, dict) else {}
        keys = [key for key in ("messages", _FOR_ONE_CALL) if given.get(key)]
        if not keys:  # the hook may still have edited a message in place
            self._hooks.finish(self._shown[self._doubled :], may_summarise=True)
        cleaned = {key: self._cleaned(given[key], whole=key == _FOR_ONE_CALL) for key in keys}
        return {**given, **cleaned} if cleaned and self._ours else update

    def _cleaned(self, written: Any, *, whole: bool) -> Any:
        if isinstance(written, Overwrite):
            return Overwrite(self._cleaned(written.value, whole=True))
        changes = self._once(
            convert_to_messages(written if isinstance(written, list) else [written])
        )
        after = changes if whole else _applied(self._shown[self._doubled :], changes)
        kept = self._hooks.finish(after, may_summarise=True)
        dropped = set(map(id, after)).difference(map(id, kept))
        return [m for m in changes if id(m) not in dropped and m.id not in self._ours]

    def _once(self, changes: list[BaseMessage]) -> list[BaseMessage]:
        """If the hook returned both copies of the message it saw twice, keep the edited one."""
        said = [i for i, message in enumerate(changes) if not isinstance(message, RemoveMessage)]
        if not (self._doubled and said):
            return changes
        (start, *rest), shown = said, self._shown
        first = changes[start]
        twins = [i for i in rest if changes[i].content == first.content]
        twins = [i for i in rest if first.id and changes[i].id == first.id] or twins
        if len(said) == len(shown):  # the whole list, perhaps with new IDs
            twins = [i for i, was in zip(rest, shown[1:], strict=True) if was is shown[0]]
        if not twins:
            return changes
        twin = changes[twins[0]]
        edited = first if twin.content == shown[0].content else twin
        return [edited if i == twins[0] else m for i, m in enumerate(changes) if i != start]


def _applied(messages: list[Any], changes: list[BaseMessage]) -> list[Any]:
    """Apply ``changes`` like ``add_messages``, but without writing IDs into the messages."""
    merged = {message.id or id(message): message for message in messages}
    for change in changes:
        if change.id == REMOVE_ALL_MESSAGES:
            merged.clear()
        elif isinstance(change, RemoveMessage):
            merged.pop(change.id, None)
        else:
            merged[change.id or id(change)] = change
    return list(merged.values())
