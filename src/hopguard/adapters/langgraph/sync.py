"""Lets one coroutine serve as both the sync and the async form of a step."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def now(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never waits, so that sync and async runs share their logic."""
    try:
        steps.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("A step of a sync run tried to wait.")
