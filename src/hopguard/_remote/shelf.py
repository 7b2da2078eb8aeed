"""Keeps a framework's pauses in the guard's store, for a resume in another process."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hopguard._remote.sealing import MAX_TOKEN, VERSION, Rejected, Sealer
from hopguard.core.wire.parts import Data

KEEP = 30 * 86400  # seconds


class SealedShelf:
    def __init__(self, sealer: Sealer) -> None:
        self._sealer = sealer

    def put(self, names: Iterable[str], data: Data) -> None:
        names = list(names)
        token = self._sealer.seal("pause", {"v": VERSION, "names": names, **data})
        for name in names:
            self._sealer.ask("set", f"hopguard:pause:{name}", token, ex=KEEP)

    def get(self, name: str) -> Data | None:
        if (token := self._sealer.ask("get", f"hopguard:pause:{name}")) is None:
            return None
        try:
            data = self._sealer.open(token, math.inf, MAX_TOKEN).data
        except Rejected as rejected:
            raise rejected.violation("A stored pause was rejected") from None
        # Another user's pause was copied under this name.
        if data["kind"] != "pause" or name not in data["names"]:
            raise Rejected("unreadable").violation("A stored pause was rejected")
        return data
