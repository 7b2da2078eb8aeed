"""Ruling out most of many texts in one pass over a prompt, instead of searching for each.

A phrase is a run of a text's words. `verbatim.find` can only find a text if all of its phrases are
in the prompt. A text that passes this test must still be searched for.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator

FEW = 64  # up to this many texts, it is faster to search for each
_LONGEST = 12  # words in a phrase, where each space or mark counts as a word
# One word, which `find` never cuts inside. From Thai on in Unicode, scripts may have no spaces, so
# each character is a word. The pattern is slow to compile, so it is compiled on first use.
_WORD = r"[^\W\u0e00-\U0010ffff]+|[\s\S]"

Phrase = tuple[str, ...]


def absent(texts: Collection[str], prompt: str) -> set[str]:
    """Return those of ``texts`` that need no search, since they can't be in ``prompt``."""
    if len(texts) <= FEW:
        return set()
    phrases = {text: _phrases_of(text) for text in texts}
    unseen = {phrase for own in phrases.values() for phrase in own}
    unseen.difference_update(_all_phrases(prompt, set(map(len, unseen))))
    return {text for text, own in phrases.items() if not unseen.isdisjoint(own)}


class TextIndex:
    """A changing set of texts, each indexed by whichever of its phrases is least used so far."""

    def __init__(self) -> None:
        self._copies: Counter[str] = Counter()
        self._unfiled: set[str] = set()
        self._phrase_of: dict[str, Phrase] = {}
        self._texts: dict[Phrase, set[str]] = {}

    def add(self, text: str) -> None:
        self._copies[text] += 1
        if text not in self._phrase_of:
            self._unfiled.add(text)

    def remove(self, text: str) -> None:
        self._copies[text] -= 1
        if self._copies[text]:
            return
        del self._copies[text]
        self._unfiled.discard(text)
        if (phrase := self._phrase_of.pop(text, None)) is not None:
            self._texts[phrase].remove(text)
            if not self._texts[phrase]:
                del self._texts[phrase]

    def candidates(self, prompt: str) -> Collection[str]:
        """Return the texts that may be in ``prompt``."""
        if len(self._copies) <= FEW:
            return self._copies
        while self._unfiled:
            text = self._unfiled.pop()
            own = _phrases_of(text) or [()]
            phrase = self._phrase_of[text] = min(own, key=lambda p: len(self._texts.get(p, ())))
            self._texts.setdefault(phrase, set()).add(text)
        phrases = {(), *_all_phrases(prompt, range(1, _LONGEST + 1))}
        return [text for phrase in phrases for text in self._texts.get(phrase, ())]


def _phrases_of(text: str) -> list[Phrase]:
    """Cut a text into phrases of one length, of which the last two may overlap."""
    words = tuple(re.findall(_WORD, text))
    return [words[: end + _LONGEST][-_LONGEST:] for end in range(0, len(words), _LONGEST)]


def _all_phrases(prompt: str, lengths: Collection[int]) -> Iterator[Phrase]:
    words = re.findall(_WORD, prompt)
    for length in lengths:
        yield from zip(*(words[skip:] for skip in range(length)), strict=False)
