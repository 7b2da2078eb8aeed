"""A flow's step cache, whose keys hold neither the constraints nor the words that we restore."""

from __future__ import annotations

from typing import Any

from hopguard.adapters.praisonai.agents import FRAMES, PraisonSteps

_NOTE = "hopguard"


class PraisonStepCache:
    """Stands before the app's cache. Outside a guarded run it changes no key."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_cache"), name)

    def get(self, key: str) -> Any:
        steps = FRAMES.get()
        if not isinstance(steps, PraisonSteps):
            return _without_note(self._cache.get(key))
        scope = steps.cache_scopes.setdefault(key, steps.run.cache_scope())
        for suffix in scope.to_read():
            if (found := self._cache.get(key + suffix)) is not None:
                scope.hit(suffix)
                if _NOTE in found:
                    steps.skip(**found[_NOTE])
                return _without_note(found)
        return None

    def set(self, key: str, value: Any) -> None:
        steps = FRAMES.get()
        if isinstance(steps, PraisonSteps) and (scope := steps.cache_scopes.get(key)):
            key += scope.to_write()
            enforcing = scope.to_read() != [""]
            if enforcing and steps.last is not None:
                value = {**value, _NOTE: {"agent": steps.last.name, "edits": dict(steps.edits)}}
        self._cache.set(key, value)


def _without_note(value: Any) -> Any:
    if value is None or _NOTE not in value:
        return value
    return {name: item for name, item in value.items() if name != _NOTE}


def scope_cache(flow: Any) -> None:
    cache = getattr(flow, "_step_cache", None)
    if cache is not None and not isinstance(cache, PraisonStepCache):
        flow._step_cache = PraisonStepCache(cache)
