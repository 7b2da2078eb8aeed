"""Relaying a framework's stream, so the framework's code is inside a run and the reader's isn't."""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from types import AsyncGeneratorType, GeneratorType
from typing import Any, TypeVar

from hopguard._callables.stepping import Body, SteppedCall, run_async_generator, run_generator

T = TypeVar("T")
Block = AbstractContextManager[Any]


def relay(
    items: Iterable[T] | Callable[[], Iterable[T]],
    *,
    step: Callable[[], Block] = nullcontext,
    whole: Block | None = None,
    each: Callable[[T], object] | None = None,
) -> Generator[T, Any, None]:
    """Yield ``items``, and close them when the reader stops.

    Each wait for an item, and the closing, is in a block of its own from ``step``. ``whole`` is
    entered at the first read and left at the end, with any error, which it may replace but not
    swallow. ``each`` sees an item before the reader does. If ``items`` is a function, it is called
    once ``whole`` has been entered.
    """

    def source() -> Any:
        made = items if isinstance(items, Iterable) else items()
        return made if type(made) is GeneratorType else _as_generator(made)

    return run_generator(_RelayedStream(step, whole, each), source)


def arelay(
    items: AsyncIterable[T] | Callable[[], AsyncIterable[T]],
    *,
    step: Callable[[], Block] = nullcontext,
    whole: Block | AbstractAsyncContextManager[Any] | None = None,
    each: Callable[[T], object] | None = None,
) -> AsyncGenerator[T, Any]:
    """Like `relay`, for an async stream. ``whole`` may be async too."""

    def source() -> Any:
        made = items if isinstance(items, AsyncIterable) else items()
        # A tracer's proxy would pass isinstance, but does its work only if `__aiter__` is called.
        return made if type(made) is AsyncGeneratorType else _as_async_generator(made)

    return run_async_generator(_RelayedStream(step, whole, each), source)


def _as_generator(items: Iterable[T]) -> Generator[T, Any, None]:
    try:
        yield from items
    finally:
        # Left to the garbage collector, an HTTP stream can close inside its pool's lock, and hang.
        if close := getattr(items, "close", None):
            close()


async def _as_async_generator(items: AsyncIterable[T]) -> AsyncGenerator[T, Any]:
    try:
        async for item in items:
            yield item
    finally:
        if close := getattr(items, "aclose", None):
            await close()


class _RelayedStream(SteppedCall):
    def __init__(
        self, step: Callable[[], Block], whole: Any, each: Callable[[Any], object] | None
    ) -> None:
        self.args, self.kwargs = (), {}
        self._step = step
        self._whole = nullcontext() if whole is None else whole
        self._each = each

    def begin(self) -> None:
        self._whole.__enter__()

    async def begin_async(self) -> None:
        if isinstance(self._whole, AbstractAsyncContextManager):
            await self._whole.__aenter__()
        else:
            self.begin()

    def step(self, method: Body, *values: Any) -> Any:
        with self._step():
            try:
                return method(*values)
            # The stream's normal end must not reach the block as an error.
            except StopIteration as stop:
                end = stop
        raise end

    async def step_async(self, pending: Awaitable[Any]) -> Any:
        with self._step():
            try:
                return await pending
            except StopAsyncIteration as stop:
                end = stop
        raise end

    def produced(self, value: Any) -> None:
        if self._each is not None:
            self._each(value)

    def conclude(self, result: Any) -> Any:
        self.close(None)  # don't pass a generator's return value to `each`
        return result

    def close(self, error: BaseException | None) -> None:
        begun, self.begun = self.begun, False
        if begun:
            self._whole.__exit__(*_details(error))

    async def close_async(self, error: BaseException | None) -> None:
        if self.begun and isinstance(self._whole, AbstractAsyncContextManager):
            self.begun = False
            await self._whole.__aexit__(*_details(error))
        else:
            self.close(error)


def _details(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)
