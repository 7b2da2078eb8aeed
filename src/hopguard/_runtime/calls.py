"""A call whose body runs inside a request: of an agent, a tool, a workflow or a framework's app."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from opentelemetry import context as otel

from hopguard._callables.stepping import UNFINISHED, Body, SteppedCall
from hopguard._runtime.context import SCOPES, Entered, Scopes, enter, leave, owner, refresh
from hopguard._runtime.request import OpenRequest


class GuardedCall(SteppedCall):
    request: OpenRequest | None = None  # the request in which the call was made
    scopes: Scopes  # what its body runs in
    trace_context: otel.Context | None = None
    _held: OpenRequest | None = None
    _runs_in: object = None

    def finish(self, error: BaseException | None) -> None:
        """End what `begin` started."""
        raise NotImplementedError

    def hold(self) -> None:
        if self.request is not None and self.request.hold():
            self._held = self.request

    def run(self, body: Body) -> Any:
        entered = enter(self.scopes, self.trace_context)
        try:
            result = body(*self.args, **self.kwargs)
            if type(result) in UNFINISHED:
                self.scopes, self._runs_in = SCOPES.get(), owner()
            return result
        finally:
            leave(entered)

    async def run_async(self, body: Body, *, resumed: bool) -> Any:
        entered = self._resume() if resumed else enter(self.scopes, self.trace_context)
        try:
            return await body(*self.args, **self.kwargs)
        finally:
            self._step_out(entered)

    def step(self, method: Body, *values: Any) -> Any:
        entered = self._resume()
        try:
            return method(*values)
        finally:
            self._suspend(entered)

    async def step_async(self, pending: Awaitable[Any]) -> Any:
        entered = self._resume()
        try:
            return await pending
        finally:
            self._suspend(entered)

    def close(self, error: BaseException | None) -> None:
        """Finish the call if it has begun, and release the request. Does nothing a second time."""
        begun, held, self.begun, self._held = self.begun, self._held, False, None
        if held is None:
            return self.finish(error) if begun else None
        try:
            if begun:
                self.finish(error)
        finally:
            ended = held.release(error)
        if ended and error is None:
            held.surface(None)

    def _resume(self) -> Entered:
        """Enter the call's scopes for its next step, which may run in another thread or task."""
        before, self._runs_in = self._runs_in, owner()
        if before is not None and before is not self._runs_in:
            self.scopes = {
                config: scope.moved_to(self._runs_in) if scope.owner is before else scope
                for config, scope in self.scopes.items()
            }
        return enter(self.scopes, self.trace_context)

    def _suspend(self, entered: Entered) -> None:
        self.scopes = SCOPES.get()
        if self.trace_context is not None:
            self.trace_context = otel.get_current()
        self._step_out(entered)

    def _step_out(self, entered: Entered) -> None:
        """Leave the call's scopes and refresh the caller's, as other calls may have ended."""
        leave(entered)
        if self.request is not None:
            refresh(self.request.config)
