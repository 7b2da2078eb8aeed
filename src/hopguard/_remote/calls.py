"""One call between processes, from each end. The transports' adapters drive these.

A method that may wait for the store has an async twin, which waits in a thread.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from hopguard._remote.continuing import continue_request, pack, scopes_without
from hopguard._remote.sealing import (
    MAX_HEADER,
    Opened,
    Rejected,
    Sealer,
    StoreUnavailable,
    digest_of,
    sealer_of,
)
from hopguard._runtime.callbacks import wait_in_thread
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import enter, leave, open_scope, take_position
from hopguard._runtime.request import OpenRequest
from hopguard.core.errors import ConfigurationError, Violation
from hopguard.core.turns import CallPosition
from hopguard.core.wire import envelope, replies, tallies
from hopguard.core.wire.parts import Data
from hopguard.telemetry._failures import logger

ENVELOPE = "hopguard-envelope"
REPLY = "hopguard-reply"
REJECTED = "hopguard-rejected"
_NGINX_ROOM = 3000  # nginx allows 4 KB for all of a response's headers, and answers 502 past that
HTTP_KEEP = 600  # seconds that the store keeps an HTTP envelope or reply, which is read at once

_Outgoing = TypeVar("_Outgoing", bound="OutgoingCall")


@contextmanager
def carried(config: GuardConfig) -> Iterator[None]:
    """In observe mode a request that can't be carried is logged, and the app goes on."""
    try:
        yield
    except (ConfigurationError, StoreUnavailable, ValueError) as error:
        if config.policy.mode == "enforce":
            raise
        logger.error("A request did not cross between processes: %s", error)


@functools.cache
def _warn_of_long_replies() -> None:
    logger.warning(
        "A reply header has over %d characters, which nginx by default turns into a 502. Give the "
        "guards on both sides one Guard(store=...), or raise proxy_buffer_size to 16k.",
        _NGINX_ROOM,
    )


class Header:
    """A payload on its way into a header. Past ``room`` characters it goes through the store."""

    def __init__(
        self,
        sealer: Sealer,
        kind: str,
        data: Data,
        keep: float,
        *,
        at: float = 0,
        key: int = 0,
        room: int = MAX_HEADER,
    ) -> None:
        token = sealer.seal(kind, data, at=at, key=key)
        if len(token) > MAX_HEADER and not sealer.has_store and (kind, data["v"]) == ("request", 1):
            token = sealer.seal(kind, tallies.without_lists(data), at=at, key=key)
        self._token = token
        self._room = room
        self._store = functools.partial(sealer.shorten, token, data["v"], keep, at=at, key=key)

    def __len__(self) -> int:
        return len(self._token)

    def value(self) -> str:
        return self._token if len(self) <= self._room else self._shorten()

    async def value_async(self) -> str:
        return self._token if len(self) <= self._room else await wait_in_thread(self._shorten)

    def _shorten(self) -> str:
        try:
            return self._store()
        except StoreUnavailable as error:
            if len(self) > MAX_HEADER:
                raise
            logger.warning("A long reply is sent whole, which a proxy may refuse: %s", error)
            return self._token


def read(sealer: Sealer, header: object, max_age: float) -> Opened:
    opened = sealer.open(header, max_age, MAX_HEADER)
    return sealer.fetch(opened) if opened.data["kind"] == "reference" else opened


async def read_async(sealer: Sealer, header: object, max_age: float) -> Opened:
    opened = sealer.open(header, max_age, MAX_HEADER)
    stored = opened.data["kind"] == "reference"
    return await wait_in_thread(lambda: sealer.fetch(opened)) if stored else opened


class OutgoingCall:
    """A call that leaves the open request."""

    sent = ""  # the header, which the reply must answer

    def __init__(self, request: OpenRequest, position: CallPosition) -> None:
        request.check()
        self.request = request
        self._sealer = sealer_of(request.config)
        self._position = position
        self._at = envelope.branch_state(request.ledger, position)
        self.data = pack(request, self._at, inside=True)
        request.ledger.note_shared(words=True)

    @classmethod
    def here(cls: type[_Outgoing], config: GuardConfig) -> _Outgoing | None:
        scope = open_scope(config)
        return None if scope is None else cls(scope.request, take_position(scope)[0])

    def expect_reply(self) -> None:
        """Tell the far side whether a stop ends in an answer, and how a long reply can come."""
        if not self._sealer.has_store:
            self.data["no_store"] = True
        self.data["answers"] = any("budget" in r for r in self.request.ledger.answers.values())

    def header(self, keep: float, at: float = 0) -> Header:
        return Header(self._sealer, "request", self.data, keep, at=at)

    def answered(self, reply: str) -> None:
        """Take the reply into the ledger, and raise any violation that ended the call."""
        with self._trusting():
            self._take(read(self._sealer, reply, HTTP_KEEP))

    async def answered_async(self, reply: str) -> None:
        with self._trusting():
            self._take(await read_async(self._sealer, reply, HTTP_KEEP))

    def turned_away(self, cause: str, host: str) -> None:
        """The far side rejected the envelope, and has recorded that itself."""
        violation = Rejected(cause).violation(f"{host} rejected the envelope")
        self.request.ledger.record([violation], None, None, None)
        self.request.check()

    def _take(self, opened: Opened) -> None:
        data = opened.data
        if data["kind"] != "reply" or data["to"] != digest_of(self.sent):
            raise Rejected("unreadable")
        error = replies.take(
            self.request.ledger, data, self._position, self._at, self.data["tallies"]
        )
        if error is not None and error.mode == "enforce":
            raise error

    @contextmanager
    def _trusting(self) -> Iterator[None]:
        request = self.request
        try:
            with carried(request.config):
                yield
        except Rejected as rejected:
            violation = rejected.violation("The reply to an envelope was rejected")
            violations = request.ledger.record([violation], None, None, None)
            request.report(violations, request.recorder.workflow)


class IncomingCall:
    """A call that came in an envelope. Its request is open from here to the end of `inside`."""

    ledger_class = envelope.ContinuedLedger

    def __init__(self, config: GuardConfig, opened: Opened, header: str) -> None:
        self._sealer = sealer_of(config)
        self._entry, self.ledger = continue_request(
            config, opened, called=True, ledger_class=self.ledger_class
        )
        self._opened = opened
        self._header = header
        self.request = self._entry.request
        self.request.replies = "answers" in opened.data

    @contextmanager
    def inside(self) -> Iterator[None]:
        entry = self._entry
        entered = enter(entry.scopes, entry.trace_context)
        try:
            self.request.check()
            yield
        except BaseException as error:
            leave(entered)
            entry.finish(error)
            raise
        leave(entered)
        entry.finish(None)

    def reply(self, raised: Violation | None) -> Header:
        data = {
            "v": self._opened.data["v"],
            "to": digest_of(self._header),
            **replies.make(self.ledger, raised),
        }
        can_store = self._sealer.has_store and not self._opened.data.get("no_store")
        room = _NGINX_ROOM if can_store else MAX_HEADER
        # The caller may not have this side's newest key yet, but it has the one that it used.
        header = Header(self._sealer, "reply", data, HTTP_KEEP, key=self._opened.key, room=room)
        if len(header) > _NGINX_ROOM and not can_store:
            _warn_of_long_replies()
        return header

    def onward(self, keep: float, at: float) -> Header:
        """Return the envelope for work that follows this call's."""
        data = pack(self.request, self.ledger.onward(), inside=False)
        data["trace"] = data["trace"] or self._opened.data["trace"]
        return Header(self._sealer, "request", data, keep, at=at)

    def again(self, keep: float, at: float) -> Header:
        """Return the envelope for another try."""
        return Header(self._sealer, "request", self._as_it_came(), keep, at=at)

    def anew(self) -> IncomingCall:
        """Open the request once more, for code that deals with this call's failure."""
        opened = self._opened._replace(data=self._as_it_came())
        return IncomingCall(self.request.config, opened, self._header)

    def _as_it_came(self) -> Data:
        """Return the envelope as it arrived, plus the constraints and calls since, but no hops."""
        data = self._opened.data
        version = tallies.version_for(self.ledger)
        spent = tallies.save(self.ledger, self.ledger.ending().repeats)
        return {
            **data,
            "v": version,
            "constraints": envelope.save_rules(self.ledger.constraints.rules, version),
            "tallies": spent,
        }


@contextmanager
def no_envelope(config: GuardConfig) -> Iterator[None]:
    """Run a call that has no envelope outside any that its task inherited from another call."""
    scope = open_scope(config)
    entered = enter(scopes_without(config), None) if scope and scope.request.sticky else None
    try:
        yield
    finally:
        if entered is not None:
            leave(entered)
