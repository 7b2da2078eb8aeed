"""``guard.request``, and the view that it yields."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType

from hopguard._runtime.context import Entered, enter, leave
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.request import OpenRequest
from hopguard.core.constraints import compile_rules, copies
from hopguard.core.errors import ConfigurationError, Violation
from hopguard.core.records import Constraint, ConstraintLike


class Request:
    """The state of one request, from ``with guard.request(...) as request``.

    You can still read it after the request has ended.
    """

    __slots__ = ("_request",)

    def __init__(self, session: OpenRequest) -> None:
        self._request = session

    @property
    def text(self) -> str:
        """The user's words."""
        return self._request.ledger.text

    @property
    def hops(self) -> int:
        """The number of hops so far, in all branches together."""
        return self._request.ledger.total

    @property
    def path(self) -> tuple[str, ...]:
        """The names of the agents on the longest path so far."""
        longest = self._request.ledger.longest
        return longest.names() if longest else ()

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The guard's constraints, and those added for this request."""
        return copies(self._request.ledger.constraints.rules)

    @property
    def violations(self) -> tuple[Violation, ...]:
        """The violations so far, including those that didn't stop the request."""
        return tuple(self._request.ledger.violations)

    @property
    def trace_id(self) -> str | None:
        """The trace's ID as 32 hex digits, or ``None`` if there is no tracer provider."""
        return self._request.ledger.trace_id

    def add_constraint(self, constraint: ConstraintLike) -> None:
        """Add a constraint for the rest of this request. It can't be removed again.

        Raises:
            ConfigurationError: The request has ended.
        """
        if self._request.ended:
            raise ConfigurationError("This request has ended, so a constraint would bind nobody.")
        self._request.ledger.tighten(compile_rules([constraint]))

    def snapshot(self) -> str:
        """Save the request's state as one encrypted string, which `Guard.resume` can continue.

        Raises:
            ConfigurationError: The guard has no ``keys``.
        """
        from hopguard._remote.snapshots import snapshot

        return snapshot(self._request)

    def __repr__(self) -> str:
        return f"<Request hops={self.hops} path={self.path}>"


class RequestBlock:
    """The ``with`` or ``async with`` block of one request."""

    def __init__(self, begin: Callable[[], RequestEntry]) -> None:
        self._begin = [begin]
        self._open: tuple[RequestEntry, Entered]

    def __enter__(self) -> Request:
        if not self._begin:
            raise ConfigurationError("A request is entered once. Call guard.request for each.")
        entry = self._begin.pop()()
        self._open = entry, enter(entry.scopes, entry.trace_context)
        return Request(entry.request)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        entry, entered = self._open
        ledger = entry.request.ledger
        if not leave(entered) and not (ledger.started or ledger.usage.tool_calls):
            entry.config.warn_once(
                "a guard.request block ended in another context than it began in, and no agent or "
                "tool ran inside it. In FastAPI, a dependency that opens it must be `async def`."
            )
        entry.finish(error)

    async def __aenter__(self) -> Request:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, _)
