"""Finding the user's words and the constraints in a text, and putting back what is missing."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence

from hopguard.core.phrases import FEW, absent

HEADER = "Constraints that bind every agent on this request:"
GAP = "\n\n"
_BLOCK = re.compile(rf"{HEADER}(?:\n- [^\n]*\(set by [^\n]*\)$)+", re.MULTILINE)

# Chinese, Japanese, Thai and similar scripts put no space between words, so a letter next to a
# match rarely means that a word was split. Such a match is rejected only if the text is at most
# this long, and so may be half of another word.
_SHORT = 3
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def find(text: str, prompt: str, start: int = 0) -> int:
    """Return where ``text`` stands in ``prompt`` as whole words, or -1."""
    # Only a text that overlaps itself ("aaaa") can use up these tries. Giving up keeps the search
    # linear, and costs at worst a second copy.
    tries = 64 + 4 * len(prompt) // (len(text) or 1)
    at = prompt.find(text, start)
    while at >= 0 and tries:
        if not text or not (_splits(prompt, at, text) or _splits(prompt, at + len(text), text)):
            return at
        at = prompt.find(text, at + 1)
        tries -= 1
    return -1


def find_near(text: str, prompt: str, hint: int) -> int:
    """Like `find`, but search from ``hint`` first. It finds every text that `find` does."""
    # Skip the hint for a text that overlaps itself, because the starting point could then decide
    # whether `find` gives up.
    if hint and text[: len(text) // 2] not in text[1:] and (at := find(text, prompt, hint)) >= 0:
        return at
    return find(text, prompt)


def _splits(prompt: str, at: int, text: str) -> bool:
    """Whether a cut before ``prompt[at]`` falls inside a word or a number."""
    if at == 0 or at == len(prompt) or prompt[at] == "\n" or prompt[at - 1] == "\n":
        return False
    left, right = prompt[at - 1], prompt[at]
    if _in_word(left) and _in_word(right):
        return len(text) <= _SHORT or not (_unspaced(left) or _unspaced(right))
    return _joins(prompt[at - 1 : at + 2]) or _joins(prompt[max(at - 2, 0) : at + 1])


def _in_word(char: str) -> bool:
    return char.isalnum() or char == "_" or unicodedata.category(char) in ("Mn", "Mc")


def _unspaced(char: str) -> bool:
    return unicodedata.name(char, "").startswith(_UNSPACED)


def _joins(three: str) -> bool:
    """Whether the middle character holds one word together, as in "can't" and "10.50"."""
    if len(three) != 3:
        return False
    left, middle, right = list(three)
    if middle in ".,":
        return left.isdigit() and right.isdigit()
    return middle in "'\u2019" and all(c.isalpha() and not _unspaced(c) for c in (left, right))


def locate(words: Sequence[str], prompt: str) -> list[int]:
    """Return where each of ``words`` is in ``prompt``, or -1.

    Turns are usually in order, so each search starts after the previous match.
    """
    places: list[int] = []
    cursor, misses = 0, 0
    gone: Collection[str] = ()
    for text in words:
        if text in gone or len(text) > len(prompt):
            places.append(-1)
            continue
        at = find(text, prompt, cursor)
        if at < 0 and cursor:
            at = find(text, prompt)
        if at >= 0:
            cursor = at + len(text)
        elif (misses := misses + 1) == FEW:
            gone = absent(words, prompt)
        places.append(at)
    return places


def render_constraints(lines: Sequence[str]) -> str:
    return "\n".join([HEADER, *lines]) if lines else ""


def is_block(text: str) -> bool:
    """Whether ``text`` is nothing but constraints as we render them."""
    return HEADER in text and bool(_BLOCK.fullmatch(text.strip()))


def without_blocks(text: str) -> str:
    """Take out the constraints that we rendered earlier, with the gap that we put beside them."""
    if HEADER not in text:
        return text
    first, *rest = _BLOCK.split(text)
    pieces = [first, *(piece.removeprefix(GAP) for piece in rest)]
    return "".join(pieces).removesuffix(GAP if rest and not pieces[-1] else "")


def missing_constraints(rendered: str, prompt: str) -> str:
    """Render only the constraints that ``prompt`` lacks, so a new constraint adds just its line."""
    if HEADER not in prompt:
        return rendered
    if rendered in prompt:
        return ""
    held = {line.strip() for line in prompt.split("\n")}
    return render_constraints([line for line in rendered.split("\n")[1:] if line not in held])


def restore_text(prompt: str, words: Sequence[str], places: Sequence[int], constraints: str) -> str:
    """Put the missing ``words``, then ``constraints``, ahead of the sender's task."""
    if constraints and prompt and places.count(-1) == len(places):
        return GAP.join([*words, constraints, prompt])  # the usual case, in one step
    parts, cursor = [], 0
    for text, at in zip(words, places, strict=True):
        if at < 0:
            parts.append(text)
        elif text and _leads(text, prompt, cursor):
            parts.append(text)
            cursor = _past(text, prompt, cursor)
    return GAP.join(filter(None, [*parts, constraints, prompt[cursor:]]))


def brief(pieces: Sequence[str], task: str) -> str:
    """Join ``pieces`` and ``task``, leaving out the copies that ``task`` starts with."""
    cursor = 0
    for piece in pieces:
        if piece and _leads(piece, task, cursor):
            cursor = _past(piece, task, cursor)
    return GAP.join(filter(None, [*pieces, task[cursor:]]))


def _leads(text: str, prompt: str, cursor: int) -> bool:
    """Whether ``text`` stands at ``cursor`` and ends its line."""
    end = cursor + len(text)
    return prompt.startswith(text, cursor) and prompt[end : end + 1] in ("", "\n")


def _past(text: str, prompt: str, cursor: int) -> int:
    end = cursor + len(text)
    return end + (len(GAP) if prompt.startswith(GAP, end) else 1)
