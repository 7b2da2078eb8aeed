"""A call that starts a task in another service, from each end. A2A's calls are of this kind.

Its envelope is in the body, so it needs no store. The task may outlast the call, and it replies
more than once: when it starts, when it pauses and when it ends.
"""

from __future__ import annotations

import math
import re
from typing import Any
from weakref import WeakValueDictionary

from hopguard._remote.calls import IncomingCall, OutgoingCall
from hopguard._remote.sealing import MAX_TOKEN, Rejected, digest_of
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import open_scope
from hopguard.core.errors import Violation
from hopguard.core.wire import replies
from hopguard.core.wire.parts import Data
from hopguard.core.wire.served import ServedLedger, save_proxy

A2A_EXTENSION = "urn:hopguard:a2a:envelope:v1"

_SENT: WeakValueDictionary[str, OutgoingTask] = WeakValueDictionary()  # by the envelope's digest


class OutgoingTask(OutgoingCall):
    """A task that the open request starts in another service."""

    def seal(self, *, proxy: bool, polled: bool = True) -> str:
        """Return the envelope. ``proxy`` says that the running agent stands for the remote one.

        If the task may be ``polled``, the request keeps this call alive for a later reply.
        """
        self.expect_reply()
        if proxy and (saved := save_proxy(self.request.ledger, self._at.inside)):
            self.data["proxy"] = saved
        token = self._sealer.seal("request", self.data)
        self._digest = digest_of(token)
        self._seen: set[str] = set()
        self._counted: Data = {"spent": 0, "repeats": [], "tallies": self.data["tallies"]}
        if polled:
            _SENT[self._digest] = self.request.pinned[id(self)] = self
        return token

    @property
    def has_reply(self) -> bool:
        return bool(self._seen)

    def is_answered_by(self, reply: str) -> bool:
        """Whether ``reply`` answers this call. A stored task may hold a reply to another call."""
        return _parts(reply)[0] == self._digest

    @staticmethod
    def awaiting(config: GuardConfig, reply: str) -> OutgoingTask | None:
        """Return the call that ``reply`` answers, if the request that is open here made it."""
        call, scope = _SENT.get(_parts(reply)[0]), open_scope(config)
        return call if call and scope and call.request is scope.request else None

    def answered(self, reply: str) -> None:
        """Take a reply's new counts into the ledger, and raise any violation that it holds."""
        if (digest := digest_of(reply)) in self._seen:
            return
        self._seen.add(digest)
        with self._trusting():
            # The reply is tied to this one call, so its age doesn't matter.
            data = self._sealer.open(_parts(reply)[1], math.inf, MAX_TOKEN).data
            if data["kind"] != "reply" or data["to"] != self._digest:
                raise Rejected("unreadable")
            self._check_name(data.get("agent"))
            before, self._counted = self._counted, data
            ledger, news = self.request.ledger, _since(before, data)
            error = replies.take(ledger, news, self._position, self._at, before["tallies"])
            if error is not None and error.mode == "enforce":
                raise error

    def _check_name(self, real: str | None) -> None:
        """Warn if a condition names the proxy, since it will see the remote agent's real name."""
        proxy = self._at.inside
        if proxy is None or "proxy" not in self.data or real in (None, proxy.agent):
            return
        for rule in self.request.ledger.constraints.rules:
            if re.search(rf"""(['"]){re.escape(proxy.agent)}\1""", rule.constraint.when or ""):
                self.request.config.warn_once(
                    f"the condition of constraint {rule.constraint.id} names {proxy.agent!r}, but "
                    f"the far agent calls itself {real!r}, and that is the name which a condition "
                    "sees. Give both the same name."
                )


class IncomingTask(IncomingCall):
    """A task that came with an envelope."""

    ledger_class = ServedLedger
    ledger: ServedLedger

    def field(self, name: str) -> Any:
        """Return one of the envelope's optional fields, or ``None``."""
        return self._opened.data.get(name)

    def reply_so_far(self, raised: Violation | None = None) -> str:
        """Return the digest of the call's envelope, a space, and the sealed reply."""
        to = digest_of(self._header)
        data = {"v": self._opened.data["v"], "to": to, **replies.make(self.ledger, raised)}
        data["agent"] = self.ledger.real_agent
        return f"{to} {self._sealer.seal('reply', data, key=self._opened.key)}"


def _since(before: Data, reply: Data) -> Data:
    """Return what is new in ``reply`` since ``before``. Each counts from the task's start."""
    still_said = [said for *said, _ in reply["repeats"]]
    # If the task has failed since, take back its repeat counts, so that a retry is no repeat.
    withdrawn = [[*said, 0] for *said, _ in before["repeats"] if said not in still_said]
    spent = reply["spent"] - before["spent"]
    return {**reply, "spent": spent, "repeats": [*withdrawn, *reply["repeats"]]}


def _parts(reply: str) -> tuple[str, str]:
    digest, _, token = reply.partition(" ")
    return digest, token
