"""What an adapter tells a run about the user's words, and what it may store of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.request import OpenRequest
from hopguard.core.caches import CacheScope
from hopguard.core.edits import notice
from hopguard.core.formats.base import MessageFormat
from hopguard.core.hooks import HookPass
from hopguard.core.messages import read_backwards
from hopguard.core.options import NO_RULES
from hopguard.core.paths import PathNode
from hopguard.core.prompts import take_attachments
from hopguard.core.turns import AgentTurn, CallPosition


class RunWords:
    """The part of a `Run` that deals with the user's words."""

    _entry: RequestEntry
    _request: OpenRequest
    _resume: Hashable | None

    def recall(self, earlier: Iterable[str]) -> None:
        """Supply the user's earlier turns, if you can read them only after the run has opened."""
        if self._entry.is_the_users():
            self._request.ledger.words.recall(earlier)
            self._request.mention_left_out()

    def notice(self, messages: Sequence[Any], format: MessageFormat) -> None:
        """Show the guard the user's messages, before the app can edit them. The run must be open.

        The guard keeps their IDs, so that it recognises them later, and their images and files.
        """
        ledger, entry = self._request.ledger, self._entry
        if entry.is_the_users() or (not entry.text and entry.branch.within is None):
            notice(ledger.words, ledger.restorable(None), read_backwards(messages, format))
            take_attachments(ledger, messages, format)

    def edits(self) -> dict[str, str]:
        """Return the new text of each turn that the app has edited, keyed by its original text.

        Save this if the framework stores the unedited words, and see `recall_edits`.
        """
        ledger = self._request.ledger
        turns = ledger.words.turns if ledger.policy.mode == "enforce" else []
        return {turn.original: turn.text for turn in turns if turn.edited}

    def recall_edits(self, edited: Callable[[str], str]) -> None:
        """Apply the `edits` of an earlier run. ``edited`` maps an original text to its new one."""
        words = self._request.ledger.words
        for turn in words.turns:
            words.edit(turn, edited(turn.original))

    def as_stored(self, texts: Iterable[str]) -> list[str]:
        """Return the user's turns with all redactions and edits applied, for you to store."""
        return self._request.ledger.words.shown(texts)

    def recall_original(self, text: str, original: str = "") -> None:
        """Report that a turn from `as_stored` had been changed, and its ``original`` if known."""
        self._request.ledger.words.recall_original(text, original)

    def before_hooks(
        self, name: str, messages: Sequence[Any], format: MessageFormat, *, follows: bool
    ) -> HookPass:
        """Like `AgentRun.before_hooks`, for hooks that run before the agent ``name`` starts.

        ``follows`` says that it will start after or under another agent of this run.
        """
        ledger, branch = self._request.ledger, self._entry.branch
        turn = AgentTurn(
            PathNode(name), CallPosition(branch), ledger.constraints, branch.repeats, NO_RULES
        )
        turn.first = not (follows or ledger.started or self._resume is not None)
        return HookPass(ledger, turn, messages, format, ())

    def cache_scope(self) -> CacheScope:
        """Return a `CacheScope`. Call it before the framework looks in a cache.

        You need it if the cache's key is made before the guard restores the user's words.
        """
        return CacheScope(self._request.ledger)
