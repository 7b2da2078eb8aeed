"""Calling the user's functions, sync or async, from code that is either."""

from __future__ import annotations

import contextvars
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from hopguard._callables.signatures import kind_of
from hopguard.telemetry._failures import log_failure

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


def watch(what: str, function: Callable[[Any], Any], argument: Any) -> Any:
    """Call a function whose failure must not reach the app."""
    try:
        return function(argument)
    except Exception as error:
        log_failure(what, error)
        return None


def ask(function: Callable[[Any], Any], question: Any, timeout: float | None) -> Any:
    """Call a sync or async ``function``, and raise ``TimeoutError`` if it takes too long."""
    from concurrent.futures import wait

    def answer() -> Any:
        result = function(question)
        if inspect.isawaitable(result):
            import asyncio

            return asyncio.run(_within(result, timeout))
        return result

    if timeout is None and kind_of(function) != "coroutine":
        return answer()
    future = _in_thread(answer)
    if not wait([future], timeout).done:
        raise TimeoutError
    return future.result()


def trio_task() -> Any:
    """Return the running trio task, or ``None``."""
    try:
        return sys.modules["trio"].lowlevel.current_task()
    except (KeyError, AttributeError, RuntimeError):
        return None


async def wait_in_thread(work: Callable[[], T]) -> T:
    if trio_task() is None:
        import asyncio

        return await asyncio.wrap_future(_in_thread(work))
    result: T = await sys.modules["trio"].to_thread.run_sync(work, abandon_on_cancel=True)
    return result


async def ask_async(function: Callable[[Any], Any], question: Any, timeout: float | None) -> Any:
    async def answer() -> Any:
        if kind_of(function) == "coroutine":
            return await function(question)
        result = await wait_in_thread(lambda: function(question))
        return await result if inspect.isawaitable(result) else result

    return await _within(answer(), timeout)


async def _within(answer: Awaitable[Any], timeout: float | None) -> Any:
    if trio_task() is not None:
        with sys.modules["trio"].move_on_after(float("inf") if timeout is None else timeout):
            return await answer
        raise TimeoutError
    import asyncio

    try:
        return await asyncio.wait_for(answer, timeout)
    except asyncio.TimeoutError:  # differs from the built-in class before Python 3.11
        raise TimeoutError from None


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """Run ``work`` in a daemon thread.

    A pool's thread would keep the process alive while it waits for a human who never answers.
    """
    from concurrent.futures import Future

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future
