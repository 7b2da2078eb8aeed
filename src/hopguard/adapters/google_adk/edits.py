"""Carries the app's edits of the user's words to later runs, since a session keeps them raw."""

from __future__ import annotations

from google.adk.events import Event

from hopguard.adapters import Run
from hopguard.adapters.google_adk.contents import text_of

_KEY = "hopguard_edits"


class SessionEdits:
    """Saves edited texts in events' ``custom_metadata``, keyed by the ID of the user's event."""

    def __init__(self, run: Run, events: list[Event], turns: list[Event]) -> None:
        self._run = run
        self._ids = {text_of(turn.content): turn.id for turn in turns}
        noted: dict[str, str] = {}
        for event in events:
            noted.update((event.custom_metadata or {}).get(_KEY, {}))
        self._stored = {text_of(t.content): noted[t.id] for t in turns if t.id in noted}
        run.recall_edits(lambda text: self._stored.get(text, text))

    def note_on(self, event: Event) -> None:
        """Add any unsaved edits to ``event``, which ADK is about to store."""
        if event.partial:
            return
        edits = self._run.edits().items()
        new = {
            raw: text for raw, text in edits if raw in self._ids and self._stored.get(raw) != text
        }
        if new:
            self._stored.update(new)
            metadata = event.custom_metadata or {}
            noted = {self._ids[raw]: text for raw, text in new.items()}
            event.custom_metadata = {**metadata, _KEY: {**metadata.get(_KEY, {}), **noted}}
