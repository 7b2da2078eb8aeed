"""Warnings about work that PraisonAI runs where hopguard can't keep it in the request."""

from __future__ import annotations

import logging
from weakref import WeakKeyDictionary

from hopguard import Guard

_logger = logging.getLogger("hopguard")
_given: WeakKeyDictionary[Guard, set[str]] = WeakKeyDictionary()


def warn_once(guard: Guard, message: str) -> None:
    given = _given.setdefault(guard, set())
    if message not in given:
        given.add(message)
        _logger.warning("Guard %r: %s", guard.name, message)
