"""One call between processes, from each end. The transports' adapters drive these.

A method that may wait for the store has an async twin, which waits in a thread.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from hopguard._context import enter, leave, open_scope, take_place
from hopguard._engine import Engine
from hopguard._remote._legs import continue_request, pack, reject, remote_of, scopes_without
from hopguard._remote._sealing import (
    MAX_HEADER,
    Opened,
    Rejected,
    Remote,
    StoreUnavailable,
    digest_of,
)
from hopguard._session import Session
from hopguard.core import envelope, replies
from hopguard.core.errors import ConfigurationError, Violation
from hopguard.core.positions import Data
from hopguard.core.turns import Place
from hopguard.telemetry._failures import logger

ENVELOPE = "hopguard-envelope"
REPLY = "hopguard-reply"
REJECTED = "hopguard-rejected"
HTTP_KEEP = 600  # seconds in the store, for what an HTTP call or its reply reads at once


@contextmanager
def carried(engine: Engine) -> Iterator[None]:
    """In observe mode a request that can't be carried is logged, and the app goes on."""
    try:
        yield
    except (ConfigurationError, StoreUnavailable, ValueError) as error:
        if engine.policy.mode == "enforce":
            raise
        logger.error("A request did not cross between processes: %s", error)


class Header:
    """A payload on its way into a header."""

    def __init__(
        self, remote: Remote, kind: str, data: Data, keep: float, *, at: float = 0, key: int = 0
    ) -> None:
        self._token = remote.seal(kind, data, at=at, key=key)
        self._shorten = functools.partial(remote.shorten, self._token, keep, at=at, key=key)

    def value(self) -> str:
        return self._token if len(self._token) <= MAX_HEADER else self._shorten()

    async def value_async(self) -> str:
        fits = len(self._token) <= MAX_HEADER
        return self._token if fits else await asyncio.to_thread(self._shorten)


def read(remote: Remote, header: object, max_age: float) -> Opened:
    opened = remote.open(header, max_age, MAX_HEADER)
    return remote.fetch(opened) if opened.data["kind"] == "reference" else opened


async def read_async(remote: Remote, header: object, max_age: float) -> Opened:
    opened = remote.open(header, max_age, MAX_HEADER)
    stored = opened.data["kind"] == "reference"
    return await asyncio.to_thread(remote.fetch, opened) if stored else opened


class Departure:
    """A call that leaves the open request."""

    sent = ""  # the header, which the reply must answer

    def __init__(self, session: Session, place: Place) -> None:
        session.check()
        self.session = session
        self._remote = remote_of(session.engine)
        self._place = place
        self._at = envelope.position(session.ledger, place)
        self.data = pack(session, self._at, inside=True)

    @classmethod
    def here(cls, engine: Engine) -> Departure | None:
        scope = open_scope(engine)
        return None if scope is None else cls(scope.session, take_place(scope)[0])

    def header(self, keep: float, at: float = 0) -> Header:
        return Header(self._remote, "request", self.data, keep, at=at)

    def answered(self, reply: str) -> None:
        """Enter what happened on the far side, and raise the violation that ended it."""
        with self._trusting():
            self._take(read(self._remote, reply, HTTP_KEEP))

    async def answered_async(self, reply: str) -> None:
        with self._trusting():
            self._take(await read_async(self._remote, reply, HTTP_KEEP))

    def turned_away(self, cause: str, host: str) -> None:
        """The far side rejected the envelope, and has recorded that itself."""
        fault = Rejected(cause).violation(f"{host} rejected the envelope")
        self.session.ledger.enter([fault], None, None, None)
        self.session.check()

    def _take(self, opened: Opened) -> None:
        data = opened.data
        if data["kind"] != "reply" or data["to"] != digest_of(self.sent):
            raise Rejected("unreadable")
        error = replies.take(self.session.ledger, data, self._place, self._at)
        if error is not None and error.mode == "enforce":
            raise error

    @contextmanager
    def _trusting(self) -> Iterator[None]:
        session = self.session
        try:
            with carried(session.engine):
                yield
        except Rejected as rejected:
            fault = rejected.violation("The reply to an envelope was rejected")
            faults = session.ledger.enter([fault], None, None, None)
            session.report(faults, session.recorder.workflow)


class Arrival:
    """A call that came in an envelope. Its request is open from here to the end of `inside`."""

    def __init__(self, engine: Engine, opened: Opened, header: str) -> None:
        self._remote = remote_of(engine)
        self._opening, self.ledger = continue_request(engine, opened, called=True)
        self._opened = opened
        self._header = header
        self.session = self._opening.session

    @contextmanager
    def inside(self) -> Iterator[None]:
        opening = self._opening
        entered = enter(opening.scopes, opening.trace_context)
        try:
            self.session.check()
            yield
        except BaseException as error:
            leave(entered)
            opening.finish(error)
            raise
        leave(entered)
        opening.finish(None)

    def reply(self, raised: Violation | None) -> Header:
        data = {"to": digest_of(self._header), **replies.make(self.ledger, raised)}
        # The caller may not have this side's newest key yet, but it has the one that it used.
        return Header(self._remote, "reply", data, HTTP_KEEP, key=self._opened.key)

    def onward(self, keep: float, at: float) -> Header:
        """Return the envelope for work that follows this call's."""
        data = pack(self.session, self.ledger.onward(), inside=False)
        data["trace"] = data["trace"] or self._opened.data["trace"]
        return Header(self._remote, "request", data, keep, at=at)

    def again(self, keep: float, at: float) -> Header:
        """Return the envelope for another try."""
        return Header(self._remote, "request", self._as_it_came(), keep, at=at)

    def anew(self) -> Arrival:
        """Open the request once more, for code that deals with this call's failure."""
        opened = self._opened._replace(data=self._as_it_came())
        return Arrival(self.session.engine, opened, self._header)

    def _as_it_came(self) -> Data:
        """No hop has been spent, but constraints that were added since stay."""
        return {**self._opened.data, "constraints": [r.record for r in self.ledger.block.rules]}


def turn_away(engine: Engine, rejected: Rejected) -> Violation | None:
    """Record a rejected envelope. In observe mode there is no error, and the call goes on."""
    fault = reject(engine, rejected)
    return fault if fault.mode == "enforce" else None


@contextmanager
def no_envelope(engine: Engine) -> Iterator[None]:
    """Keep a call that has none out of an envelope that its task inherited from another call."""
    scope = open_scope(engine)
    entered = enter(scopes_without(engine), None) if scope and scope.session.sticky else None
    try:
        yield
    finally:
        if entered is not None:
            leave(entered)
