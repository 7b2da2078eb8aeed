"""The one way to run a call of each kind: plain, coroutine, generator and async generator.

A `SteppedCall` says what happens before the body, around each of its steps, and after it.
"""

from __future__ import annotations

import sys
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any

from hopguard._callables.signatures import Args, Kind, Kwargs

Body = Callable[..., Any]


class SteppedCall:
    """One call. The object is created at the call, and begun when the body is about to run."""

    args: Args
    kwargs: Kwargs
    begun = False

    def begin(self) -> None:
        """Run the checks. If this raises, it has cleaned up after itself."""
        raise NotImplementedError

    async def begin_async(self) -> None:
        self.begin()

    def hold(self) -> None:
        """Called if the body is a stream, which may be read long after the call."""

    def run(self, body: Body) -> Any:
        """Run a plain function."""
        raise NotImplementedError

    async def run_async(self, body: Body, *, resumed: bool) -> Any:
        """Await the body. ``resumed`` means that a plain function already ran and returned it."""
        raise NotImplementedError

    def step(self, method: Body, *values: Any) -> Any:
        """Run a generator up to its next ``yield``."""
        raise NotImplementedError

    async def step_async(self, pending: Awaitable[Any]) -> Any:
        raise NotImplementedError

    def produced(self, value: Any) -> None:
        """Look at a value that the body returned or yielded."""

    def close(self, error: BaseException | None) -> None:
        """End the call, whether or not it has begun. Does nothing a second time."""
        raise NotImplementedError

    async def close_async(self, error: BaseException | None) -> None:
        self.close(error)

    def conclude(self, result: Any) -> Any:
        try:
            self.produced(result)
        finally:
            self.close(None)  # a refused handoff is the handoff's error, not the agent's
        return result


def run_plain(
    call: SteppedCall, body: Body, conclude: Callable[[SteppedCall, Any], Any] | None = None
) -> Any:
    call.begin()
    call.begun = True
    try:
        result = call.run(body)
    except BaseException as error:
        call.close(error)
        raise
    if type(result) in UNFINISHED:
        return follow(call, result)
    return call.conclude(result) if conclude is None else conclude(call, result)


def follow(call: SteppedCall, result: Any) -> Any:
    """Guard the coroutine or generator that a plain function returned, until it finishes."""
    call.begun = True
    if type(result) is types.CoroutineType:
        return _coroutine(call, lambda *_, **__: result, _UnstartedCall(call, result))
    return UNFINISHED[type(result)](call, lambda *_, **__: result)


class _UnstartedCall:
    """Closes a call whose coroutine or async generator is dropped before its first step."""

    def __init__(self, call: SteppedCall, inner: Coroutine[Any, Any, Any] | None = None) -> None:
        self._call = call
        self._inner = inner

    def __del__(self) -> None:
        if self._inner is not None:
            self._inner.close()
        self._call.close(GeneratorExit())


def run_coroutine(call: SteppedCall, body: Body) -> Coroutine[Any, Any, Any]:
    return _coroutine(call, body, None)


async def _coroutine(call: SteppedCall, body: Body, _: _UnstartedCall | None) -> Any:
    if not (resumed := call.begun):
        await call.begin_async()
        call.begun = True
    try:
        result = await call.run_async(body, resumed=resumed)
    except BaseException as error:
        call.close(error)
        raise
    return call.conclude(result)


def run_generator(call: SteppedCall, body: Body) -> Generator[Any, Any, Any]:
    call.hold()
    generator = _generator(call, body)
    # Advance into the generator's `try`, so that closing it unread still releases the request.
    next(generator)
    return generator


def _generator(call: SteppedCall, body: Body) -> Generator[Any, Any, Any]:
    try:
        sent = yield
        if not call.begun:
            call.begin()
            call.begun = True
        inner = body(*call.args, **call.kwargs)
        method = inner.send
        try:
            while True:
                try:
                    item = call.step(method, sent)
                except StopIteration as stop:
                    result = stop.value
                    break
                call.produced(item)
                try:
                    method, sent = inner.send, (yield item)
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    method, sent = inner.throw, thrown
        finally:
            call.step(inner.close)
    except BaseException as error:
        call.close(error)
        raise
    return call.close(None) if result is None else call.conclude(result)


def run_async_generator(call: SteppedCall, body: Body) -> AsyncGenerator[Any, Any]:
    call.hold()
    return _async_generator(call, body, _UnstartedCall(call))


async def _async_generator(
    call: SteppedCall, body: Body, _: _UnstartedCall
) -> AsyncGenerator[Any, Any]:
    try:
        if not call.begun:
            await call.begin_async()
            call.begun = True
        inner = body(*call.args, **call.kwargs)
        pending = _first_step(inner)
        try:
            while True:
                try:
                    item = await call.step_async(pending)
                except StopAsyncIteration:
                    break
                call.produced(item)
                try:
                    pending = inner.asend((yield item))
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    pending = inner.athrow(thrown)
        finally:
            await call.step_async(inner.aclose())
    except BaseException as error:
        await call.close_async(error)
        raise
    await call.close_async(None)


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start ``inner`` without registering it with the event loop.

    Otherwise the loop could close ``inner`` while `_async_generator` is closing it too.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


RUNNERS: dict[Kind, Callable[[SteppedCall, Body], Any]] = {
    "plain": run_plain,
    "coroutine": run_coroutine,
    "generator": run_generator,
    "async_generator": run_async_generator,
}
UNFINISHED: dict[type, Callable[[SteppedCall, Body], Any]] = {
    types.CoroutineType: run_coroutine,
    types.GeneratorType: run_generator,
    types.AsyncGeneratorType: run_async_generator,
}
