"""How a hook finds where it stands: in which run, and where in that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Generic, TypeVar, cast

from hopguard._runtime.context import FRAMES
from hopguard.adapters._kit.spec import Adapter

T = TypeVar("T")


class Frames(Generic[T]):
    """An adapter's own note of where the running code stands, which is any object but ``None``.

    A frame follows the request into tasks and thread pools. Work that is left running keeps its
    frame after the run has closed, so ask `Run.is_current` before you add to a run.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def get(self) -> T | None:
        return cast("T | None", FRAMES.get().get(self._adapter))

    def at(self, frame: T | None) -> AbstractContextManager[None]:
        """Put a block in ``frame``, or outside any."""
        return holding(FRAMES, {**FRAMES.get(), self._adapter: frame})


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set ``variable`` for a block, which may be in a coroutine or generator that is dropped."""
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # collected in another context, where it was never set
            variable.reset(token)
