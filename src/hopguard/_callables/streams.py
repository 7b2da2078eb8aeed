"""Streams that are objects, and not generators: a tracer's wrapper, or an SDK's own class."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import wrapt

from hopguard._callables.signatures import kind_of
from hopguard._callables.stepping import (
    RUNNERS,
    UNFINISHED,
    Body,
    SteppedCall,
    run_async_generator,
    run_generator,
    run_plain,
)


def runner_for(fn: Callable[..., Any]) -> Callable[[SteppedCall, Body], Any]:
    """Return the function that runs a call of ``fn``.

    A generator function under another library's decorator may return that library's stream object.
    """
    kind = kind_of(fn)
    streams = kind == "plain" and kind_of(inspect.unwrap(fn)) in ("generator", "async_generator")
    return _run_wrapped_generator if streams else RUNNERS[kind]


def is_stream(value: Any) -> bool:
    """Whether ``value`` is an iterator, or can be read only with ``async for``.

    A collection that also supports ``async for``, such as a QuerySet, is not a stream.
    """
    only_async = isinstance(value, AsyncIterable) and not isinstance(value, Iterable)
    return only_async or isinstance(value, Iterator)


def steer(call: SteppedCall, stream: Any, *, owned: bool = False) -> Any:
    """Wrap ``stream`` so that each of its steps runs inside ``call``.

    Only a generator or an ``owned`` stream is closed when its reader drops it. Any other may be a
    file that the app still has open.
    """
    call.begun = True
    if type(stream) in UNFINISHED:
        return UNFINISHED[type(stream)](call, lambda *_, **__: stream)
    if isinstance(stream, Iterator):
        return _Stream(stream, run_generator(call, lambda *_, **__: _items(stream, owned)))
    return _AsyncStream(stream, run_async_generator(call, lambda *_, **__: _aitems(stream, owned)))


def _run_wrapped_generator(call: SteppedCall, body: Body) -> Any:
    return run_plain(call, body, _conclude_or_steer)


def _conclude_or_steer(call: SteppedCall, result: Any) -> Any:
    return steer(call, result, owned=True) if is_stream(result) else call.conclude(result)


def _items(stream: Any, owned: bool) -> Any:
    shared = not (owned or hasattr(stream, "send"))
    return (yield from itertools.chain(stream) if shared else stream)


async def _aitems(stream: Any, owned: bool) -> AsyncIterator[Any]:
    try:
        async for item in stream:
            yield item
    except GeneratorExit:
        if owned and hasattr(stream, "aclose"):
            await stream.aclose()
        raise


class _Steered(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy with the stream's class and attributes. It intercepts only reading and closing."""

    def __init__(self, stream: Any, steps: Any) -> None:
        super().__init__(stream)
        self._self_steps = steps


class _Stream(_Steered):
    def __iter__(self) -> _Stream:
        return self

    def __next__(self) -> Any:
        return next(self._self_steps)

    def send(self, value: Any) -> Any:
        return self._self_steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._self_steps.throw(*error)

    def close(self) -> None:
        self._self_steps.close()
        getattr(self.__wrapped__, "close", bool)()  # it may never have been read

    def __enter__(self) -> Any:
        inside = self.__wrapped__.__enter__()
        return self if inside is self.__wrapped__ else inside


class _AsyncStream(_Steered):
    # wrapt 1 makes every proxy look iterable, and servers ask which kind a stream is.
    __iter__ = None  # type: ignore[assignment]

    def __aiter__(self) -> _AsyncStream:
        return self

    def __anext__(self) -> Any:
        return self._self_steps.__anext__()

    async def aclose(self) -> None:
        await self._self_steps.aclose()
        if hasattr(self.__wrapped__, "aclose"):  # it may never have been read
            await self.__wrapped__.aclose()

    async def __aenter__(self) -> Any:
        inside = await self.__wrapped__.__aenter__()
        return self if inside is self.__wrapped__ else inside

    async def __aexit__(self, *error: Any) -> Any:
        return await self.__wrapped__.__aexit__(*error)
