"""One pass of a message list through the app's own hooks, which may redact the user's words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hopguard.core import edits, messages, prompts
from hopguard.core.formats.base import ChatMessage, MessageFormat
from hopguard.core.layouts import Placed
from hopguard.core.ledger import Ledger
from hopguard.core.turns import AgentTurn


class HookPass:
    """Lets the guard see how the app's hooks edit the user's words.

    Give the hooks ``messages``, and pass what they return to `finish`. At an agent's first model
    call, ``messages`` also holds each turn that the guard is about to restore, so that a hook can
    redact it. `finish` takes those turns out again.
    """

    def __init__(
        self,
        ledger: Ledger,
        turn: AgentTurn,
        items: Sequence[Any],
        format: MessageFormat,
        kept: Sequence[Any] | None,
    ) -> None:
        """``kept`` is the messages that the provider holds, or ``None`` after the first call."""
        self._ledger, self._turn, self._format = ledger, turn, format
        self._before = messages.read_all(items, format)
        self._missing: list[Placed] = []
        self.messages = list(items)
        edits.notice(ledger.words, ledger.restorable(turn), reversed(self._before))
        if kept is not None and not turn.first and ledger.policy.mode == "enforce":
            self._add_missing(kept)

    def finish(self, items: Sequence[Any], *, may_summarise: bool = False) -> list[Any]:
        """Record the hooks' edits, and return their list without the turns that the guard added.

        Pass ``may_summarise`` for a hook that usually replaces the history with a summary or a
        task, such as a handoff's filter.
        """
        words, chat = self._ledger.words, messages.read_all(items, self._format)
        if not self._missing and chat == self._before:
            return list(items)
        theirs = {message.text for message in self._before}
        ours: set[int] = set()
        end = len(chat)
        for one in reversed(self._missing):  # a hook that trims drops the oldest first
            for index in reversed(range(end)):
                _, label, text = chat[index].text.partition(f"{one.label}\n")
                if label and chat[index].role == "user" and chat[index].text not in theirs:
                    if not edits.holds(text, one.turn):
                        words.edit(one.turn, text)
                    ours.add(end := index)
                    break
        after = [message for index, message in enumerate(chat) if index not in ours]
        if ours and not any(map(messages.opens_turn, after)) and self._has_task:
            return list(items)  # the hook merged the added turns into the agent's task
        self._mask_alike(after)
        turns = self._ledger.restorable(self._turn)
        edits.compare(words, turns, self._before, after, may_summarise=may_summarise)
        return [item for index, item in enumerate(items) if index not in ours]

    def _mask_alike(self, after: Sequence[ChatMessage]) -> None:
        """Hide in the added turns whatever the hook hid in the last user message.

        A hook that redacts only the last message never looks at the turns that the guard added.
        """
        old, new = ([m.text for m in chat if m.is_users][-1:] for chat in (self._before, after))
        if old and new and old != new:
            for one in self._missing:
                edits.mask_alike(self._ledger.words, one.turn, old[0], new[0])

    @property
    def _has_task(self) -> bool:
        return any(map(messages.opens_turn, self._before))

    def _add_missing(self, kept: Sequence[Any]) -> None:
        ledger, turn, chat = self._ledger, self._turn, self._before
        turns = prompts.wanted_turns(ledger, turn, ledger.policy.reading(turn.agent, turn.own))
        request = ledger.words.asked(turn.message.stand_in)
        held = [*messages.read_all(kept, self._format), *chat]
        places = zip(turns, prompts.locate(ledger, turns, held), strict=True)
        self._missing = [Placed(one, at, one is request) for one, at in places if at < 0]
        head, end = messages.bounds(chat)
        index = next((i for i in reversed(range(head, end)) if messages.opens_turn(chat[i])), head)
        like = self.messages[0] if self.messages else None
        self.messages[index:index] = [
            self._format.user(one.labelled(), like) for one in self._missing
        ]
