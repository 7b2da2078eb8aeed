"""Adds a suffix to ``CachePolicy`` keys, so that no user gets a result made from another's words.

LangGraph makes the key from a node's input, which lacks what the guard adds to prompts.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from langgraph.cache.base import FullKey

from hopguard.adapters import CacheScope, PatchedCall, Run
from hopguard.adapters.langgraph.agents import LangGraphFrame, Place
from hopguard.adapters.langgraph.state import LangGraphRunState


class _ScopedCache:
    """One run's view of the app's cache. Lookups also try each key with the request's suffixes."""

    def __init__(self, cache: Any, run: Run) -> None:
        self._cache = cache
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        scope = self._run.cache_scope()
        wanted = _wanted(scope, keys)
        return _best(scope, wanted, self._cache.get(tuple(wanted)))

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        scope = self._run.cache_scope()
        wanted = _wanted(scope, keys)
        return _best(scope, wanted, await self._cache.aget(tuple(wanted)))


def look_up(call: PatchedCall, here: Place) -> Any:
    loop = call.instance
    if loop.cache is not None and not isinstance(loop.cache, _ScopedCache):
        state = (here.node if isinstance(here, LangGraphFrame) else here).state
        loop.cache = _ScopedCache(loop.cache, state.run)
    return call.proceed()


@contextmanager
def keyed(state: LangGraphRunState, task: Any) -> Iterator[None]:
    """Wrap a task's run, and then set the cache key under which its result may be stored."""
    run, key = state.run, task.cache_key
    if key is None or run.guard.mode != "enforce":
        yield
        return
    scope, edits = run.cache_scope(), run.edits()
    if state.resumed:  # the result may depend on the user's words from before the pause
        scope.hit(scope.to_read()[0])
    try:
        yield
    finally:
        # Don't cache a task that edited the user's words. A hit would skip the app's redactor, and
        # later agents would get the unedited words.
        key = key._replace(key=key.key + scope.to_write()) if run.edits() == edits else None
        object.__setattr__(task, "cache_key", key)


def _wanted(scope: CacheScope, keys: Sequence[FullKey]) -> dict[FullKey, tuple[FullKey, str]]:
    ends = scope.to_read()
    return {(space, key + end): ((space, key), end) for space, key in keys for end in ends}


def _best(
    scope: CacheScope, wanted: dict[FullKey, tuple[FullKey, str]], found: Mapping[FullKey, Any]
) -> dict[FullKey, Any]:
    best: dict[FullKey, Any] = {}
    for stored, (key, suffix) in wanted.items():
        if stored in found and key not in best:
            best[key] = found[stored]
            scope.hit(suffix)
    return best
