"""The limits on hops. Every check of one goes through here."""

from __future__ import annotations

from typing import NamedTuple


class HopLimits(NamedTuple):
    max_hops: int
    max_total_hops: int
    max_repeats: int | None

    def exceeded(self, depth: int, total: int) -> str | None:
        """Name the limit that a request is past at this ``depth`` and ``total``, if any."""
        if depth > self.max_hops:
            return f"max_hops={self.max_hops}"
        if total > self.max_total_hops:
            return f"max_total_hops={self.max_total_hops}"
        return None

    def repeated_too_often(self, times: int) -> bool:
        return self.max_repeats is not None and times > self.max_repeats

    def share_used(self, depth: int, total: int) -> float:
        """Return how much of the nearer limit a request has used."""
        return max(depth / (self.max_hops or 1), total / (self.max_total_hops or 1))

    def stricter(self, other: HopLimits) -> HopLimits:
        repeats = (n for n in (self.max_repeats, other.max_repeats) if n is not None)
        return HopLimits(
            min(self.max_hops, other.max_hops),
            min(self.max_total_hops, other.max_total_hops),
            min(repeats, default=None),
        )
