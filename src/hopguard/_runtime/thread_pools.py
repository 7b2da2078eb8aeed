"""Carries a request into ``ThreadPoolExecutor``, which unlike asyncio copies no context."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel

from hopguard._runtime.context import FRAMES, SCOPES, Scopes, enter, leave, owner


@functools.cache
def patch_thread_pools() -> None:
    """Called when the first request opens. Work submitted outside a request is untouched."""
    from concurrent.futures import ThreadPoolExecutor

    original: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Copy only hopguard's state and the trace. The app's other context variables stay behind.
        work = _Submission()
        scopes = {
            config: scope.fork(work)
            for config, scope in SCOPES.get().items()
            if config.propagate and (scope.request.sticky or not scope.request.ended)
        }
        if scopes:
            fn = functools.partial(work.run, scopes, FRAMES.get(), otel.get_current(), fn)
        return original(self, fn, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]


class _Submission:
    """One job given to a pool. It owns the job's branch until a thread starts the job."""

    _done = False

    def done(self) -> bool:
        return self._done

    def run(
        self,
        scopes: Scopes,
        frames: dict[object, object],
        trace: otel.Context,
        fn: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        me = owner()
        entered = enter({config: scope.moved_to(me) for config, scope in scopes.items()}, trace)
        token = FRAMES.set(frames)
        try:
            return fn(*args, **kwargs)
        finally:
            self._done = True
            FRAMES.reset(token)
            leave(entered)
