"""What an adapter itself must remember across a pause."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from hopguard._api.guard import Guard
from hopguard._runtime.pauses import Recent, new_store

T = TypeVar("T")


class PauseNotes(Generic[T]):
    """Keeps an adapter's notes across a pause.

    They are kept with the guard, because the app may be built again before the resume. Each guard
    keeps as many notes as pauses. Never put a user's text in a note, because keys can collide.
    """

    def __init__(self) -> None:
        self._notes: WeakKeyDictionary[Guard, Recent[T]] = WeakKeyDictionary()

    def get(self, guard: Guard, key: Hashable) -> T | None:
        """Return the note under ``key``, or ``None``."""
        notes = self._notes.get(guard)
        return None if notes is None else notes.get(key)

    def put(self, guard: Guard, key: Hashable, note: T | None) -> None:
        """Keep ``note`` under ``key``. ``None`` removes the note."""
        self._notes.setdefault(guard, new_store()).put(key, note)
