"""Running a guarded call of each kind: plain, coroutine, generator and async generator."""

from __future__ import annotations

import sys
import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any

from opentelemetry import context as otel

from hopguard._callables.signatures import Args, Kind, Kwargs
from hopguard._runtime.context import SCOPES, Entered, Scopes, enter, leave, owner, refresh

if TYPE_CHECKING:
    from hopguard._runtime.request import OpenRequest

Body = Callable[..., Any]


class GuardedCall:
    """One call of an agent, tool or workflow. It is made at the call, and begun when it runs."""

    args: Args
    kwargs: Kwargs
    request: OpenRequest | None = None  # the request in which it was called
    scopes: Scopes  # what its body runs in
    trace_context: otel.Context | None = None
    begun = False
    _held: OpenRequest | None = None
    runs_in: object = None

    def begin(self) -> None:
        """Run the checks. If this raises, it has cleaned up and `finish` is not called."""
        raise NotImplementedError

    async def begin_async(self) -> None:
        self.begin()

    def produced(self, value: Any) -> None:
        """Look at a value that the body returned or yielded."""

    def finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def hold(self) -> None:
        if self.request is not None and self.request.hold():
            self._held = self.request

    def close(self, error: BaseException | None) -> None:
        """Finish if it has begun, and let go of the request. Does nothing a second time."""
        begun, held, self.begun, self._held = self.begun, self._held, False, None
        if held is None:
            return self.finish(error) if begun else None
        try:
            if begun:
                self.finish(error)
        finally:
            ended = held.release(error)
        if ended and error is None:
            held.check()

    def conclude(self, result: Any) -> Any:
        try:
            self.produced(result)
        finally:
            self.close(None)  # a refused handoff is the handoff's error, not the agent's
        return result

    def resume(self) -> Entered:
        """Step into a body that runs in pieces, perhaps each in another thread or task."""
        before, self.runs_in = self.runs_in, owner()
        if before is not None and before is not self.runs_in:
            self.scopes = {
                config: scope.moved_to(self.runs_in) if scope.owner is before else scope
                for config, scope in self.scopes.items()
            }
        return enter(self.scopes, self.trace_context)

    def suspend(self, entered: Entered) -> None:
        self.scopes = SCOPES.get()
        if self.trace_context is not None:
            self.trace_context = otel.get_current()
        self.step_out(entered)

    def step_out(self, entered: Entered) -> None:
        """Leave a body during whose waits other calls may have ended."""
        leave(entered)
        if self.request is not None:
            refresh(self.request.config)


def run_plain(call: GuardedCall, body: Body) -> Any:
    call.begin()
    call.begun = True
    entered = enter(call.scopes, call.trace_context)
    try:
        result = body(*call.args, **call.kwargs)
        unfinished = type(result) in UNFINISHED
        if unfinished:
            call.scopes, call.runs_in = SCOPES.get(), owner()
    except BaseException as error:
        leave(entered)
        call.close(error)
        raise
    leave(entered)
    return follow(call, result) if unfinished else call.conclude(result)


def follow(call: GuardedCall, result: Any) -> Any:
    """Guard the coroutine or generator that a plain function returned, until it finishes."""
    call.begun = True
    if type(result) is types.CoroutineType:
        return _coroutine(call, lambda *_, **__: result, _Unstarted(call, result))
    return UNFINISHED[type(result)](call, lambda *_, **__: result)


class _Unstarted:
    """Closes a call whose coroutine or async generator is dropped before its first step."""

    def __init__(self, call: GuardedCall, inner: Coroutine[Any, Any, Any] | None = None) -> None:
        self._call = call
        self._inner = inner

    def __del__(self) -> None:
        if self._inner is not None:
            self._inner.close()
        self._call.close(GeneratorExit())


def run_coroutine(call: GuardedCall, body: Body) -> Coroutine[Any, Any, Any]:
    return _coroutine(call, body, None)


async def _coroutine(call: GuardedCall, body: Body, _: _Unstarted | None) -> Any:
    if call.begun:
        entered = call.resume()
    else:
        await call.begin_async()
        call.begun = True
        entered = enter(call.scopes, call.trace_context)
    try:
        result = await body(*call.args, **call.kwargs)
    except BaseException as error:
        call.step_out(entered)
        call.close(error)
        raise
    call.step_out(entered)
    return call.conclude(result)


def run_generator(call: GuardedCall, body: Body) -> Generator[Any, Any, Any]:
    call.hold()
    generator = _generator(call, body)
    next(generator)  # into its `try`, so that closing it unused still lets go of the request
    return generator


def _generator(call: GuardedCall, body: Body) -> Generator[Any, Any, Any]:
    def step(method: Callable[..., Any], *values: Any) -> Any:
        entered = call.resume()
        try:
            return method(*values)
        finally:
            call.suspend(entered)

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
                    item = step(method, sent)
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
            step(inner.close)
    except BaseException as error:
        call.close(error)
        raise
    return call.close(None) if result is None else call.conclude(result)


def run_async_generator(call: GuardedCall, body: Body) -> AsyncGenerator[Any, Any]:
    call.hold()
    return _async_generator(call, body, _Unstarted(call))


async def _async_generator(
    call: GuardedCall, body: Body, _: _Unstarted
) -> AsyncGenerator[Any, Any]:
    async def step(pending: Any) -> Any:
        entered = call.resume()
        try:
            return await pending
        finally:
            call.suspend(entered)

    try:
        if not call.begun:
            await call.begin_async()
            call.begun = True
        inner = body(*call.args, **call.kwargs)
        pending = _first_step(inner)
        try:
            while True:
                try:
                    item = await step(pending)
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
            await step(inner.aclose())
    except BaseException as error:
        call.close(error)
        raise
    call.close(None)


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start it unseen by the event loop, which would otherwise close it while we are doing so."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


RUNNERS: dict[Kind, Callable[[GuardedCall, Body], Any]] = {
    "plain": run_plain,
    "coroutine": run_coroutine,
    "generator": run_generator,
    "async_generator": run_async_generator,
}
UNFINISHED: dict[type, Callable[[GuardedCall, Body], Any]] = {
    types.CoroutineType: run_coroutine,
    types.GeneratorType: run_generator,
    types.AsyncGeneratorType: run_async_generator,
}
