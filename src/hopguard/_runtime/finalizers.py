"""Keeps the request from being lost when a ``__del__`` sets a context variable, as LiteLLM's do.

Before Python 3.12 the collector may run in the middle of ``ContextVar.set``. If a finalizer then
sets a variable too, the first call goes on reading a mapping that has been freed, and any variable
may vanish, ours among them. A copy of the context keeps that mapping alive.
"""

from __future__ import annotations

import functools
import gc
import sys
from contextvars import Context, copy_context


class _ContextKeeper:
    """Holds the context in which the last collection began, until the next one begins."""

    _kept: Context | None = None

    def __call__(self, phase: str, _: object) -> None:
        if phase == "start":
            self._kept = copy_context()


@functools.cache
def survive_finalizers() -> None:
    """Called when the first request opens."""
    if sys.version_info < (3, 12):
        gc.callbacks.append(_ContextKeeper())
