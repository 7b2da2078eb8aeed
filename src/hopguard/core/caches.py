"""What to add to a cache's keys, so that no request gets a result made from another's words."""

from __future__ import annotations

import hashlib
import json

from hopguard.core.ledger import Ledger


class CacheScope:
    """Gives suffixes for a cache key, so that no user gets a result made from another's words.

    Get one from `Run.cache_scope` before each lookup. If the guard added nothing to the work, its
    suffix is empty, and the result is shared as before.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._constraints, self._words = ledger.constraints_shared, ledger.words_shared

    def to_read(self) -> list[str]:
        """Return the suffixes to try on the framework's key, in this order. The last is empty."""
        if self._ledger.policy.mode != "enforce":
            return [""]
        return list(dict.fromkeys([self._suffix(words=True), self._suffix(words=False), ""]))

    def hit(self, suffix: str) -> None:
        """Report a result found under ``suffix``. What is made from it is kept equally private."""
        if suffix:
            self._ledger.note_shared(words=suffix != self._suffix(words=False))

    def to_write(self) -> str:
        """Return the suffix for a result that has just been made."""
        ledger = self._ledger
        if ledger.constraints_shared is self._constraints or ledger.policy.mode != "enforce":
            return ""
        return self._suffix(words=ledger.words_shared is not self._words)

    def _suffix(self, *, words: bool) -> str:
        ledger = self._ledger
        if not words and not ledger.constraints.carried:
            return ""
        said = ledger.words.identity(ledger.restorable(None)) if words else None
        digest = hashlib.sha256(json.dumps([ledger.constraints.digest, said]).encode())
        return f":hopguard:{digest.hexdigest()}"
