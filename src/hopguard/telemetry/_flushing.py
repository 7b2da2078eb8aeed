"""Exports a violation ahead of the exporters' schedule, from threads of its own.

Each destination has its thread, so that a trace backend that hangs holds back no alert. A thread
lives only while violations keep coming.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from typing import Any

from hopguard.telemetry._failures import log_failure, logger
from hopguard.telemetry._proxies import behind

EXIT_WAIT = 10.0  # seconds that an exit waits for the collector
_GATHER = 0.1  # before the first flush, so that the spans around a violation's can end
# The pause after each flush. A flush sends all of the app's metrics, so the pause grows while
# violations keep coming.
_FIRST_REST, _LONGEST_REST = 1.0, 5.0


class _Flusher(threading.Thread):
    def __init__(self, destination: Any) -> None:
        super().__init__(name="hopguard-flush", daemon=True)
        self._destination = destination
        self.due = True
        self.exiting = threading.Event()

    def run(self) -> None:
        self.exiting.wait(_GATHER)
        rest = _FIRST_REST
        while self._take():
            try:
                # A metric reader that the app has shut down would export all the same, and warn.
                if not getattr(self._destination, "_shutdown", False):
                    self._destination.force_flush()
            except Exception as error:
                log_failure("Exporting a violation", error)
            self.exiting.wait(rest)
            rest = min(2 * rest, _LONGEST_REST)

    def _take(self) -> bool:
        with _lock:
            due, self.due = self.due, False
            if not due:
                _flushers.pop(id(self._destination), None)
            return due


_flushers: dict[int, _Flusher] = {}
_lock = threading.RLock()  # a finalizer may end a span while this thread holds it


def flush_soon(provider: object) -> None:
    """Have a tracer or meter provider export what it holds. Returns at once."""
    try:
        # Go behind logfire's proxy: it flushes under a lock that a request's get_tracer needs.
        for destination in _destinations(behind(provider)):
            with _lock:
                if flusher := _flushers.get(id(destination)):
                    flusher.due = True
                else:
                    flusher = _Flusher(destination)
                    flusher.start()
                    _flushers[id(destination)] = flusher
                    _finish_at_exit(os.getpid())
    except Exception as error:
        log_failure("Exporting a violation", error)


def finish() -> None:
    """Wait for recent violations to be exported. With none, it returns at once."""
    deadline = time.monotonic() + EXIT_WAIT
    with _lock:
        flushers = list(_flushers.values())
        for flusher in flushers:
            flusher.due = True  # for the spans around the request, which ended after it
            flusher.exiting.set()
    for flusher in flushers:
        flusher.join(max(0.0, deadline - time.monotonic()))
    if any(flusher.is_alive() for flusher in flushers):
        logger.warning(
            "The collector did not answer within %g seconds of this process's exit, so a "
            "violation's alert or trace may be lost.",
            EXIT_WAIT,
        )


def _destinations(provider: object) -> list[Any]:
    """Return what to flush. The SDK has no public list of a provider's processors or readers."""
    if processors := getattr(provider, "_active_span_processor", None):
        # An older SDK's own flush stops at the first processor that doesn't define one.
        return list(getattr(processors, "_span_processors", [processors]))
    if consumer := getattr(provider, "_measurement_consumer", None):
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

        # Flushing a reader that is scraped would put each series into the next scrape twice.
        readers = consumer._reader_storages
        return [reader for reader in readers if isinstance(reader, PeriodicExportingMetricReader)]
    return [provider] if hasattr(provider, "force_flush") else []


@functools.cache
def _finish_at_exit(pid: int) -> None:
    """Call `finish` at exit. Unlike atexit, this also works in a multiprocessing worker."""
    from multiprocessing.util import Finalize

    Finalize(None, finish, exitpriority=0)


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _flushers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)  # the threads don't exist in the child
