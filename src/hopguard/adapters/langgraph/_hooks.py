"""Wrapping LangGraph's and LangChain's own functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from hopguard import ConfigurationError

T = TypeVar("T")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with one that calls ``wrapper(original, ...)``."""
    original = getattr(owner, name, None)
    if original is None:
        raise ConfigurationError(
            f"This version of LangGraph has no {owner.__name__}.{name}, which hopguard needs. "
            "docs/frameworks.md lists the supported versions."
        )
    if getattr(original, "hopguard", False):
        return

    # Not a plain function for a coroutine function: callers inspect it.
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    def called(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    hook: Any = functools.wraps(original)(
        awaited if inspect.iscoroutinefunction(original) else called
    )
    hook.hopguard = True
    setattr(owner, name, hook)


def now(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never waits, so that sync and async runs share their logic."""
    try:
        steps.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("A step of a sync run tried to wait.")
