"""Finds what became of one passage, when the text around it has been rewritten as a whole."""

from __future__ import annotations

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

_LINES = re.compile(r"[^\n]*\n|[^\n]+").findall
_WORDS = re.compile(r"\w+|\W").findall
_MARGIN = 12  # characters on each side that show a passage to be in its old place
_MOST_WORDS = 2000  # comparing is quadratic, so past this many it ignores the commonest


class RewrittenPassage(NamedTuple):
    text: str
    in_place: bool  # the text on both sides of it is unchanged


class _Stretch(NamedTuple):
    same: bool
    old: slice
    new: slice


class Rewrite:
    def __init__(self, old: str, new: str) -> None:
        self._old, self._new = old, new

    def of(self, passage: str) -> RewrittenPassage | None:
        """Return what replaced ``passage``, or ``None`` if it was absent, unchanged or deleted."""
        old, new = self._old, self._new
        if (start := old.find(passage)) < 0 or passage in new:
            return None
        end = start + len(passage)
        first, last = self._moved(start).start, self._moved(end - 1).stop
        left, right = old[:start][-_MARGIN:], old[end:][:_MARGIN]
        in_place = bool(left and right) and new.endswith(left, 0, first)
        text = new[first:last]
        if not text.strip():
            return None
        return RewrittenPassage(text, in_place and new.startswith(right, last))

    @cached_property
    def _lines(self) -> list[_Stretch]:
        return _compare(self._old, self._new, _LINES)

    def _moved(self, index: int) -> slice:
        """Return the slice of the new text that replaced the old character at ``index``."""
        found, base = _holding(self._lines, index), 0
        if not found.same:
            index, base = index - found.old.start, found.new.start
            found = _holding(_compare(self._old[found.old], self._new[found.new], _WORDS), index)
        if not found.same:
            return slice(base + found.new.start, base + found.new.stop)
        at = base + found.new.start + index - found.old.start
        return slice(at, at + 1)


def _compare(old: str, new: str, split: Callable[[str], list[str]]) -> list[_Stretch]:
    before, after = split(old), split(new)
    was, now = ([0, *accumulate(map(len, pieces))] for pieces in (before, after))
    matcher = SequenceMatcher(None, before, after, autojunk=len(after) > _MOST_WORDS)
    return [
        _Stretch(tag == "equal", slice(was[a], was[b]), slice(now[c], now[d]))
        for tag, a, b, c, d in matcher.get_opcodes()
    ]


def _holding(stretches: list[_Stretch], index: int) -> _Stretch:
    return next(stretch for stretch in stretches if index < stretch.old.stop)
