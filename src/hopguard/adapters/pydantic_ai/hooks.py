"""Shows the app's hooks the words that the guard will restore, and takes them out again."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

from pydantic_ai.messages import ModelMessage, UserPromptPart
from pydantic_ai.models import ModelRequestContext

from hopguard.adapters import AgentRun, HookPass
from hopguard.adapters.formats import replaced
from hopguard.adapters.pydantic_ai.messages import PydanticItem, PydanticItems, join, split, text_of


class _ShownRequest:
    """A copy of a `ModelRequest` that the hooks are shown, with the guard's added parts in it."""

    def __init__(self, copy: ModelMessage, original: ModelMessage) -> None:
        self._copy, self._original = copy, original
        self._fields = {**vars(copy), "parts": list(original.parts)}

    def write_back(self, items: list[PydanticItem]) -> list[PydanticItem]:
        """Swap the original back in for the copy, keeping any changes a hook made to the copy."""
        places = [index for index, item in enumerate(items) if item.message is self._copy]
        if not places:
            return items
        now = {**vars(self._copy), "parts": [items[index].part for index in places]}
        vars(self._original).update({k: v for k, v in now.items() if v != self._fields.get(k)})
        self._fields = now
        return [*items[: places[0]], *split([self._original]), *items[places[-1] + 1 :]]


class HookWindow:
    """Adds the user's words to the messages while a run's hooks have them. Its guards share it.

    The words are added as parts of the `ModelRequest` that holds the agent's task. So a hook sees
    the usual number of messages, and a hook that redacts only the newest message redacts the words
    too.
    """

    def __init__(self) -> None:
        self._format = PydanticItems()
        self._passes: list[HookPass] = []
        self._stored: list[ModelMessage] = []
        # The label of each part that the guard added, keyed by timestamp, which most copies keep.
        self._labels: dict[datetime, str] = {}
        self._taken_out: set[datetime] = set()
        self._copies: list[_ShownRequest] = []

    def open(
        self, agents: Sequence[AgentRun], request: ModelRequestContext, stored: list[ModelMessage]
    ) -> None:
        """``stored`` is the run's own history, to which a history processor's result is written."""
        self.close(request)
        given = split(request.messages)
        # A hook that tries a request again may have kept the list that it was shown.
        items = [item for item in given if _stamp(item) not in self._taken_out]
        self._passes = [agent.before_hooks(items, self._format) for agent in agents]
        self._stored = stored
        theirs, shown = set(map(id, items)), list(items)
        for one in self._passes:
            offset = len(shown) - len(items)
            for index, item in enumerate(one.messages):
                if id(item) not in theirs:
                    shown.insert(offset + index, self._marked(item))
        if self._labels or len(items) != len(given):
            request.messages = join(shown)
            homes = {id(item.part): item.message for item in items if item.part is not None}
            known = {id(item.message) for item in items}
            for message in request.messages if self._labels else ():
                home = next(filter(None, (homes.get(id(part)) for part in message.parts)), None)
                if home is not None and id(message) not in known:
                    self._copies.append(_ShownRequest(message, home))

    def clean_history(self) -> None:
        if self._labels:
            self._stored[:] = self._finish(self._stored)

    def close(self, request: ModelRequestContext) -> None:
        """Record the hooks' edits, and take the added words out. Does nothing a second time."""
        if not self._passes:
            return
        self.clean_history()
        left = self._finish(request.messages)
        if self._labels:
            request.messages = left
            self._taken_out.update(self._labels.keys() - map(_stamp, split(left)))
        self._passes, self._labels, self._copies = [], {}, []

    def _marked(self, item: PydanticItem) -> PydanticItem:
        stamp = max([datetime.now(timezone.utc), *self._labels]) + timedelta(microseconds=1)
        self._labels[stamp] = item.part.content.partition("\n")[0]
        return item._replace(part=replaced(item.part, timestamp=stamp))

    def _finish(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        items = list(map(self._labelled, split(messages)))
        for one in reversed(self._passes):
            items = one.finish(items)
        if not self._labels:
            return messages
        for copy in self._copies:
            items = copy.write_back(items)
        return join(items)

    def _labelled(self, item: PydanticItem) -> PydanticItem:
        """Put back the label, where a hook has replaced the whole text."""
        label = self._labels.get(stamp) if (stamp := _stamp(item)) else None
        if label is None or f"{label}\n" in (text := text_of(item.part.content)):
            return item
        return item._replace(part=replaced(item.part, content=f"{label}\n{text}"))


def _stamp(item: PydanticItem) -> datetime | None:
    return item.part.timestamp if isinstance(item.part, UserPromptPart) else None
