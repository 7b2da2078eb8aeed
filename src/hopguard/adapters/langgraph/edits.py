"""Saves the app's edits of the user's words in the thread, which stores its inputs unedited.

Each note of edits is saved as a checkpoint's pending write for a task that doesn't exist, so it
never shows in the graph's state.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from langgraph.checkpoint.base.id import uuid6

_CHANNEL = "__hopguard_edits__"


class ThreadEdits:
    """Holds each edited text, keyed by a hash of the original text."""

    def __init__(self, known: Mapping[str, str] | None = None) -> None:
        self.known = dict(known or {})

    def __call__(self, text: str) -> str:
        return self.known.get(_digest(text), text) if self.known else text

    def read(self, checkpoints: Iterable[Any]) -> None:
        writes = (write for saved in checkpoints for write in saved.pending_writes or ())
        notes = {task: note for task, channel, note in writes if channel == _CHANNEL}
        for task in sorted(notes):  # their IDs sort by time
            self.known.update(notes[task])

    def add(self, edits: Mapping[str, str]) -> dict[str, str]:
        """Record ``edits``, and return the new ones, keyed by hash."""
        new = {_digest(was): text for was, text in edits.items() if self(was) != text}
        self.known.update(new)
        return new


async def write_note(saver: Any, config: Any, note: dict[str, str], blocking: bool) -> None:
    arguments = config, [(_CHANNEL, note)], str(uuid6())
    if blocking:
        saver.put_writes(*arguments)
    else:
        await saver.aput_writes(*arguments)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
