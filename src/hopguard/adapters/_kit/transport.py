"""What every transport shares: claiming an app, and admitting a call by its envelope."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from hopguard._api.guard import Guard
from hopguard._remote import calls
from hopguard._remote.calls import IncomingCall
from hopguard._remote.continuing import check_max_age, reject
from hopguard._remote.sealing import MAX_TOKEN, Rejected, Sealer, has_keys, sealer_of
from hopguard._remote.tasks import IncomingTask
from hopguard._runtime.config import GuardConfig
from hopguard.adapters._kit.marks import mark, marks_of
from hopguard.core.errors import ConfigurationError, Violation


def claim(obj: Any, guard: Guard, *, sends: bool = True) -> GuardConfig:
    """Mark ``obj`` as carrying this guard's envelopes. A message can hold only one guard's."""
    if sends:
        sealer_of(guard._config)
    if marks := marks_of(obj):
        raise ConfigurationError(
            f"This {type(obj).__name__} is already instrumented, for guard "
            f"{marks[0].guard.name!r}. Call hopguard.instrument on it once."
        )
    mark(obj, guard)
    return guard._config


class TurnedAway(Exception):
    """A call may not run. Its violation has been recorded, and ``cause`` is for its sender."""

    def __init__(self, violation: Violation, cause: str) -> None:
        self.violation = violation
        self.cause = cause


class Admission:
    """Decides whether a call that comes in runs, and in which request."""

    def __init__(self, guard: Guard, *, require_envelope: bool, max_age: float) -> None:
        check_max_age(max_age)
        self.config = guard._config
        self.max_age = max_age
        if require_envelope:
            sealer_of(self.config)
        self._required = require_envelope

    def admit(self, header: str | None, *, exempt: bool = False) -> IncomingCall | None:
        """Return the call's request, or ``None`` if it runs outside any. May raise `TurnedAway`.

        An ``exempt`` call needs no envelope.
        """
        with self._judging():
            if header is not None:
                opened = calls.read(self._sealer, header, self.max_age)
                return IncomingCall(self.config, opened, header)
            if not exempt:
                self._allow_missing()
        return None

    async def admit_async(self, header: str | None) -> IncomingCall | None:
        """Like `admit`, but waiting for the store doesn't block the event loop."""
        with self._judging():
            if header is not None:
                opened = await calls.read_async(self._sealer, header, self.max_age)
                return IncomingCall(self.config, opened, header)
            self._allow_missing()
        return None

    def admit_task(self, token: str | None) -> IncomingTask | None:
        """Like `admit`, for an envelope that came in a body, and so may be of any length."""
        with self._judging():
            if token is not None:
                opened = self._sealer.open(token, self.max_age, MAX_TOKEN)
                return IncomingTask(self.config, opened, token)
            self._allow_missing()
        return None

    def inside(self, incoming: IncomingCall | None) -> AbstractContextManager[None]:
        """Put a block in the request that was admitted, or outside any that came before it."""
        return incoming.inside() if incoming else calls.no_envelope(self.config)

    @property
    def _sealer(self) -> Sealer:
        if not has_keys(self.config):  # its sender counts on constraints that we can't read
            raise Rejected("unreadable")
        return sealer_of(self.config)

    def _allow_missing(self) -> None:
        if self._required:
            raise Rejected("missing")

    @contextmanager
    def _judging(self) -> Iterator[None]:
        try:
            with calls.carried(self.config):
                yield
        except Rejected as rejected:
            violation = reject(self.config, rejected)
            if violation.mode == "enforce":  # otherwise the call goes on, outside any request
                raise TurnedAway(violation, rejected.cause) from None


def extend(obj: Any, mixin: type) -> None:
    """Give one object a subclass with ``mixin`` first: Python looks up __call__ on the class."""
    kind = type(obj)
    looks = {"__module__": kind.__module__, "__doc__": kind.__doc__}
    obj.__class__ = type(kind.__name__, (mixin, kind), looks)
