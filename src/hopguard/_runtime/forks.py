"""A forked child is outside every request that was open in its parent.

A process pool forks its workers during one user's request, and then uses them for everyone.
"""

from __future__ import annotations

import functools
import os
from weakref import WeakSet

from hopguard._runtime.request import OpenRequest

_requests: WeakSet[OpenRequest] = WeakSet()


def end_in_children(request: OpenRequest) -> None:
    _register()
    _requests.add(request)


@functools.cache
def _register() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_end_all)


def _end_all() -> None:
    for request in _requests:
        request.ended = True
        request.ledger.renew_lock()
