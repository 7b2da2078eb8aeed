"""A median from counts, which take far less memory than the values would."""

from __future__ import annotations

from collections import Counter


def median_high(counts: Counter[int]) -> int:
    """The middle value, or the higher of the two. It is 0 if there are none."""
    before = counts.total() // 2
    for value in sorted(counts):
        before -= counts[value]
        if before < 0:
            return value
    return 0
