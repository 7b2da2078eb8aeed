"""What is done once a library has been imported.

A process that imports only httpx or uvicorn shouldn't wait for a guard that it may never use, so
the rest of hopguard is imported inside the functions.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hopguard._launch.watcher import NOTES, put_first, refuse

if TYPE_CHECKING:
    from hopguard._launch.process import GuardedProcess

KEYS = "HOPGUARD_KEYS"
undoing: list[Callable[[], None]] = []
_started: list[GuardedProcess] = []
_lock = threading.RLock()


def process() -> GuardedProcess:
    """Return this process's guard and its state, which are made at the first need."""
    # This import may itself call `process`, so it comes before the lock.
    from hopguard._launch.process import GuardedProcess

    with _lock:
        if not _started:
            try:
                _started.append(GuardedProcess(keys()))
            except Exception as error:
                refuse(str(error))
            undoing.append(lambda: _started.pop().undo())
        return _started[0]


def keys() -> list[str]:
    return os.environ.get(KEYS, "").replace(",", " ").split()


def framework(adapter: str) -> None:
    process().guard_framework(adapter)


def own_guards(_: Any) -> None:
    process()


def uvicorn(config: Any) -> None:
    """Guard the ASGI app when uvicorn loads it. It does so in each worker, also under gunicorn."""

    def guard_app(settings: Any) -> None:
        settings.loaded_app = process().guard_asgi(settings.loaded_app)

    _after_each_call(config.Config, "load", guard_app)


def celery(base: Any) -> None:
    if keys():
        _after_each_call(base.Celery, "__init__", lambda app: process().guard_celery(app))


def httpx(package: Any) -> None:
    if keys():
        for kind in (package.Client, package.AsyncClient):
            _after_each_call(kind, "__init__", lambda client: process().guard_httpx(client))


def otel_launcher(launcher: Any) -> None:
    """Put our sitecustomize first again: opentelemetry-instrument's own doesn't run ours."""
    if NOTES in os.environ:
        # Private, but there is no hook between its change to PYTHONPATH and the exec.
        execl = launcher.execl

        def execl_with_ours_first(*arguments: Any) -> None:
            put_first(os.environ)
            execl(*arguments)

        launcher.execl = execl_with_ours_first


def _after_each_call(kind: type, name: str, then: Callable[[Any], None]) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def followed(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        then(self)

    setattr(kind, name, followed)
    undoing.append(lambda: setattr(kind, name, method))
