"""Carries a request into ``ThreadPoolExecutor``, which unlike asyncio copies no context."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel

from hopguard._context import SCOPES, Scopes, enter, leave, owner


@functools.cache
def patch_thread_pools() -> None:
    """Called when the first request opens. Work submitted outside a request is untouched."""
    from concurrent.futures import ThreadPoolExecutor

    original: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Only our own state and the trace go along: the app's other variables stay its business.
        work = _Work()
        scopes = {
            engine: scope.fork(work)
            for engine, scope in SCOPES.get().items()
            if engine.propagate and not scope.session.ended
        }
        if scopes:
            fn = functools.partial(work.run, scopes, otel.get_current(), fn)
        return original(self, fn, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]


class _Work:
    """One submission."""

    _done = False

    def done(self) -> bool:
        return self._done

    def run(
        self,
        scopes: Scopes,
        trace: otel.Context,
        fn: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        me = owner()
        entered = enter({engine: scope.moved_to(me) for engine, scope in scopes.items()}, trace)
        try:
            return fn(*args, **kwargs)
        finally:
            self._done = True
            leave(entered)
