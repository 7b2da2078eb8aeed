"""Marking an app as being under a guard, and refusing what a guard would only seem to cover."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from hopguard._api.guard import Guard
from hopguard.core.errors import ConfigurationError

_KEY = "_hopguard"


@dataclass(frozen=True)
class Mark:
    """An app's guard. ``state`` is the adapter's own, and the app's copies share it."""

    guard: Guard
    state: Any = None

    def __deepcopy__(self, memo: object) -> Mark:
        return self


def marks_of(app: Any) -> tuple[Mark, ...]:
    """Return the marks on an object, or on a class and its bases."""
    if isinstance(app, type):
        return getattr(app, _KEY, ())
    # Not getattr: a proxy would answer with the marks of what it wraps.
    holder = (
        app.__pydantic_private__ if isinstance(app, BaseModel) else getattr(app, "__dict__", {})
    )
    marks: tuple[Mark, ...] = (holder or {}).get(_KEY, ())
    return marks


def mark(
    app: Any, guard: Guard, state: Any = None, *, what: str = "", shared: bool = False
) -> None:
    """Record that ``app`` is under ``guard``. This replaces any earlier mark of the same guard.

    ``state`` is for the adapter's own use. If the app is under another guard, this raises
    `ConfigurationError`, unless you pass ``shared``. ``what`` names the app in that error.
    """
    others = [known for known in marks_of(app) if known.guard is not guard]
    if others and not shared:
        require_same_guard(what or f"This {type(app).__name__}", others[0].guard, guard)
    _store(app, (*others, Mark(guard, state)))


def copy_marks(app: Any, duplicate: Any) -> None:
    """Give ``duplicate`` the guards of ``app``. Use it if a framework copies field by field."""
    if marks := marks_of(app):
        _store(duplicate, marks)


def _store(app: Any, marks: tuple[Mark, ...]) -> None:
    if isinstance(app, BaseModel):  # pydantic copies private attributes, and never serialises them
        private = {**(app.__pydantic_private__ or {}), _KEY: marks}
        object.__setattr__(app, "__pydantic_private__", private)
    elif isinstance(app, type):
        setattr(app, _KEY, marks)
    else:
        vars(app)[_KEY] = marks


def require_same_guard(what: str, known: Guard | None, guard: Guard) -> None:
    """Raise `ConfigurationError` if ``known``, the guard that ``what`` has, is another guard."""
    if known is not None and known is not guard:
        raise ConfigurationError(
            f"{what} is already under the guard {known.name!r}, and takes only one guard. Give it, "
            "and all that runs with it, the same guard."
        )


def cannot_guard(guard: Guard, reason: str) -> None:
    """Report work that no hook would see. Raises ``ConfigurationError``, or warns if observing."""
    guard._config.cannot_guard(reason)


def warn_once(guard: Guard, message: str) -> None:
    """Tell the user of a gap that need not stop the run, and what to change."""
    guard._config.warn_once(message)
