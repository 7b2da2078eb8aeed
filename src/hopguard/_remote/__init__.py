"""A request that outlives its process: ``request.snapshot`` and ``guard.resume``."""

from __future__ import annotations

from hopguard._context import open_scope, take_place
from hopguard._engine import Engine
from hopguard._opening import Opening
from hopguard._remote._legs import check_max_age, continue_request, pack, reject, remote_of
from hopguard._remote._sealing import MAX_TOKEN, Rejected, Remote
from hopguard._request import RequestBlock
from hopguard._session import Session
from hopguard.core import envelope
from hopguard.core.turns import Place

__all__ = ["Remote", "resume", "snapshot"]


def snapshot(session: Session) -> str:
    remote, ledger = remote_of(session.engine), session.ledger
    scope = open_scope(session.engine)
    inside = scope is not None and scope.session is session
    place = take_place(scope)[0] if scope and inside else Place(ledger.root)
    at = envelope.position(ledger, place, every_offer=True)
    return remote.seal("request", pack(session, at, inside=inside, pause=True))


def resume(engine: Engine, token: str, max_age: float) -> RequestBlock:
    remote = remote_of(engine)
    check_max_age(max_age)

    def begin() -> Opening:
        try:
            opened = remote.open(token, max_age, MAX_TOKEN)
            if opened.data["kind"] == "reference":
                opened = remote.fetch(opened)
            return continue_request(engine, opened, called=False)[0]
        except Rejected as rejected:
            # In observe mode too: there is no request to continue.
            raise reject(engine, rejected) from None

    return RequestBlock(begin)
