"""Makes the servers that skip ``atexit`` wait for a violation's export before they exit.

An app may run under them without ``instrument``, so this is not left to the adapters.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import wrapt

from hopguard.telemetry._flushing import finish


@functools.cache
def watch_exits() -> None:
    """Hook each server now if it has been imported, and otherwise when it is."""
    wrapt.register_post_import_hook(_hook_celery, "celery.signals")
    wrapt.register_post_import_hook(_hook_uvicorn, "uvicorn.server")


def _hook_celery(signals: Any) -> None:
    """Flush when a pool's child exits, which it does through ``os._exit``."""
    signals.worker_process_shutdown.connect(_child_exits)


def _child_exits(**_: Any) -> None:
    finish()


def _hook_uvicorn(server: Any) -> None:
    """Flush at shutdown. After a graceful stop, uvicorn kills itself by raising SIGTERM again.

    It does so as gunicorn's worker too. Its only hook is the lifespan, which belongs to the app and
    may be turned off.
    """
    wrapt.wrap_function_wrapper(server, "Server.shutdown", _shut_down)


async def _shut_down(
    shutdown: Callable[..., Awaitable[None]], _: Any, args: Any, kwargs: Any
) -> None:
    try:
        await shutdown(*args, **kwargs)
    finally:
        finish()  # not in the loop's executor, which the app's own stuck work may have filled
