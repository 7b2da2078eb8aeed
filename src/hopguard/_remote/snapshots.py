"""A request that outlives its process: ``request.snapshot`` and ``guard.resume``."""

from __future__ import annotations

from collections.abc import Callable

from hopguard._remote.continuing import check_max_age, continue_request, pack, reject
from hopguard._remote.sealing import MAX_TOKEN, Rejected, sealer_of
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import open_scope, take_position
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.request import OpenRequest
from hopguard.core.turns import CallPosition
from hopguard.core.wire import envelope


def snapshot(request: OpenRequest) -> str:
    sealer, ledger = sealer_of(request.config), request.ledger
    scope = open_scope(request.config)
    inside = scope is not None and scope.request is request
    position = take_position(scope)[0] if scope and inside else CallPosition(ledger.root)
    at = envelope.branch_state(ledger, position, every_pending=True)
    return sealer.seal("request", pack(request, at, inside=inside, pause=True))


def resume(config: GuardConfig, token: str, max_age: float) -> Callable[[], RequestEntry]:
    """Return the function that opens the saved request."""
    sealer = sealer_of(config)
    check_max_age(max_age)

    def begin() -> RequestEntry:
        try:
            opened = sealer.open(token, max_age, MAX_TOKEN)
            if opened.data["kind"] == "reference":
                opened = sealer.fetch(opened)
            return continue_request(config, opened, called=False)[0]
        except Rejected as rejected:
            # In observe mode too: there is no request to continue.
            raise reject(config, rejected) from None

    return begin
