"""Names from traces, written so that they stay text and match only themselves."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import count

from hopguard.core.constraints import is_glob, matches

_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Patterns:
    """Escapes names for a policy, which reads them as globs: an agent called * would match all."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._known: dict[str, str] = {}

    def of(self, name: str) -> str:
        if name not in self._known:
            self._known[name] = name if self._is_safe(name) else self._escaped(name)
        return self._known[name]

    def _is_safe(self, name: str) -> bool:
        """Whether a name needs no escaping. "Analyst [EU]" doesn't, unless it matches another."""
        if not name.strip() or "*" in name or "?" in name:
            return False
        return not is_glob(name) or not any(matches(one, [name]) for one in self._names - {name})

    def _escaped(self, name: str) -> str:
        """Escape a name. A pattern also matches its own spelling, so it must equal no real name."""
        special = re.compile(r"[*?[]" if name.strip() else r"\s")
        for copies in count(1):
            pattern = special.sub("[" + r"\g<0>" * copies + "]", name)
            if pattern not in self._names:
                break
        return pattern


def quoted(text: str) -> str:
    """A TOML string on one line, with nothing in it that a terminal would obey."""
    return '"' + "".join(map(_spelt, text)) + '"'


def key(text: str) -> str:
    return text if _BARE_KEY.fullmatch(text) else quoted(text)


def mention(text: str) -> str:
    """A name or an ID, for a comment."""
    return key(text[:80]) + ("..." if len(text) > 80 else "")


def can_be_written(text: str) -> bool:
    """TOML can't hold half of a surrogate pair, and a policy has no empty name."""
    return bool(text) and not _SURROGATE.search(text)


def _spelt(character: str) -> str:
    if character in '"\\':
        return "\\" + character
    if character.isprintable():
        return character
    code = ord(character)
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"
