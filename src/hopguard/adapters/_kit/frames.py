"""How a hook finds out which run it is in, and where in that run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Generic, TypeVar, cast

from hopguard._runtime.context import FRAMES
from hopguard.adapters._kit.spec import Adapter

T = TypeVar("T")


class Frames(Generic[T]):
    """Holds an adapter's current frame: an object that says which run the calling code is in.

    A frame can be anything but ``None``. It follows the request into tasks and thread pools. Work
    that is left running keeps its frame after the run has closed, so check `Run.is_current` before
    you add to a run.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def get(self) -> T | None:
        """Return the current frame, or ``None`` if there is none."""
        return cast("T | None", FRAMES.get().get(self._adapter))

    def at(self, frame: T | None) -> AbstractContextManager[None]:
        """Make ``frame`` current for a ``with`` block. ``None`` puts the block outside any."""
        return holding(FRAMES, {**FRAMES.get(), self._adapter: frame})


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set ``variable`` for a ``with`` block. It is safe in a generator that is never finished."""
    token = variable.set(value)
    try:
        yield
    finally:
        # If the generator is garbage-collected in another context, the reset fails. That is
        # harmless, because the variable was never set there.
        with suppress(ValueError):
            variable.reset(token)
