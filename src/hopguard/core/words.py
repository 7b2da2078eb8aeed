"""The user's words: each turn in all its forms, and which turns an agent gets back."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from hopguard.core.errors import ConfigurationError, Mode
from hopguard.core.formats.base import MessageFormat
from hopguard.core.handoffs import fingerprint
from hopguard.core.lazy import lazy

MAX_CHARACTERS = 1_000_000
# A request shorter than this, such as "Yes, do it.", can't be understood alone, so the turn before
# it is restored too.
STANDS_ALONE = 16
LONGEST_BACKGROUND = 2000

Redact = Callable[[str], str]


class UserTurn:
    """One message of the user's. ``text`` is the only form that is ever restored or shown."""

    id: Any = None  # the ID of the turn's message, if the framework gives messages IDs
    edited = False  # whether the app changed the turn after the guard had read it

    def __init__(self, original: str, redact: Redact | None) -> None:
        self.original = original
        self.text = original if redact is None else redact(original)
        if not isinstance(self.text, str):
            raise ConfigurationError(f"`redact` must return a str, not {type(self.text)}.")
        self.versions: tuple[str, ...] = (self.text, original)

    @lazy
    def forms(self) -> tuple[str, ...]:
        """The texts that count as this turn: each version, also stripped, with LF or with CRLF."""
        bare = [text.strip() for text in self.versions]
        unix = [text.replace("\r\n", "\n").replace("\r", "\n") for text in bare]
        windows = [text.replace("\n", "\r\n") for text in unix]
        return tuple(filter(str.strip, dict.fromkeys([*self.versions, *bare, *unix, *windows])))

    @lazy
    def other_forms(self) -> tuple[str, ...]:
        return tuple(form for form in self.forms if form != self.text)

    def add_version(self, text: str) -> None:
        self.versions += (text,)
        for derived in ("forms", "other_forms"):
            vars(self).pop(derived, None)


class Selection(NamedTuple):
    """The turns that one agent is to have, the request last."""

    turns: list[UserTurn]
    texts: list[str]
    plain: bool  # whether ``texts`` are the only forms to look for


NOTHING = Selection([], [], True)


class UserWords:
    """The user's words in one request: the request itself, and the turns before it.

    If the app passed the earlier turns, all are restored by default. If the guard found them in a
    history, `background` picks which to restore.
    """

    left_out = False  # an earlier turn was too long to keep

    def __init__(
        self, text: str, earlier: Iterable[str], redact: Redact | None, *, found: bool
    ) -> None:
        turns = self._within_limit(check_words(text, earlier))
        self._redact = redact
        self.request = UserTurn(text, redact)
        self.earlier = [UserTurn(turn, redact) for turn in turns]
        self.found = found  # whether the earlier turns came from a history, not from the app
        self.attachments: Sequence[Any] = ()
        self.attachment_format: MessageFormat | None = None
        self.withheld_from: set[str] = set()
        # Set where only the redacted words are known, because they came from another process.
        self.redact_to_compare: Redact | None = None
        self._selections: dict[tuple[str, int | None], Selection] = {}
        self._stand_ins: dict[str, UserTurn] = {}
        # Each edited turn's new text, keyed by a hash of its original text.
        self._edits: dict[bytes | None, str] = {}

    @property
    def turns(self) -> list[UserTurn]:
        return [*self.earlier, self.request]

    def recall(self, earlier: Iterable[str]) -> None:
        """Add earlier turns found after the request opened, unless the request already has some."""
        if not self.earlier:
            turns = self._within_limit(check_words("", earlier))
            self.earlier = [UserTurn(turn, self._redact) for turn in turns]
            self.found, self._selections = True, {}
            self.apply_edits(self._edits)

    def _within_limit(self, turns: Sequence[str]) -> Sequence[str]:
        """Replace each turn that is too long with an empty one.

        Such a turn stays in the chat's history, so raising would fail every later request.
        """
        if turns and max(map(len, turns)) > MAX_CHARACTERS:
            self.left_out = True
            return [turn if len(turn) <= MAX_CHARACTERS else "" for turn in turns]
        return turns

    def attach(self, attachments: Sequence[Any], format: MessageFormat) -> None:
        if attachments and not self.attachments:
            self.attachments, self.attachment_format = attachments, format

    def stand_in(self, text: str) -> str:
        """Use ``text`` as the user's words in a request with none. Return the key for `asked`."""
        turn = UserTurn(text, self._redact)
        if (known := self._stand_ins.setdefault(turn.text, turn)).original != text:
            known.add_version(text)
            self._selections = {}
        return turn.text

    def asked(self, stand_in: str) -> UserTurn:
        if self.request.original or not stand_in:
            return self.request
        return self._stand_ins.get(stand_in) or self._stand_ins[self.stand_in(stand_in)]

    def background(self, request: UserTurn, earlier_turns: int | None) -> list[UserTurn]:
        """Return the earlier turns that go with ``request``."""
        if earlier_turns is not None:
            return self.earlier[-earlier_turns:] if earlier_turns else []
        if not self.found:
            return self.earlier
        if len(request.original.strip()) >= STANDS_ALONE:
            return []
        return [turn for turn in self.earlier[-1:] if len(turn.text) <= LONGEST_BACKGROUND]

    def selection(self, stand_in: str, earlier_turns: int | None) -> Selection:
        """Return the request and its background, less any blank turn."""
        # A change to the words replaces this dict, so a stale result can't get into the new one.
        made = self._selections
        if (found := made.get((stand_in, earlier_turns))) is None:
            request = self.asked(stand_in)
            turns = [
                t for t in (*self.background(request, earlier_turns), request) if t.text.strip()
            ]
            plain = self.redact_to_compare is None and not any(t.other_forms for t in turns)
            found = made[stand_in, earlier_turns] = Selection(turns, [t.text for t in turns], plain)
        return found

    def edit(self, turn: UserTurn, text: str) -> None:
        """Record the app's edit of ``turn``. From now on, only the edited text is restored."""
        if text not in turn.versions:
            turn.add_version(text)
            turn.text, turn.edited = UserTurn(text, self._redact).text, True
            turn.add_version(turn.text)
            self._selections = {}
            self._edits[fingerprint(turn.original)] = turn.text

    def edits(self) -> dict[bytes | None, str]:
        return dict(self._edits)

    def apply_edits(self, edits: dict[bytes | None, str]) -> None:
        """Apply the edits that `edits` returned before a pause."""
        self._edits = {**edits, **self._edits}
        for turn in self.turns if self._edits else ():
            if (text := self._edits.get(fingerprint(turn.original))) is not None:
                self.edit(turn, text)

    def shown(self, texts: Iterable[str]) -> list[str]:
        """Return some of the user's turns as redacted, and as the app has edited them."""
        now = {form: turn.text for turn in self.turns for form in turn.versions}
        return [now[text] if text in now else UserTurn(text, self._redact).text for text in texts]

    def recall_original(self, text: str, original: str) -> None:
        """Record that the turn ``text`` arrived edited. ``original`` is empty if it is unknown."""
        for turn in (turn for turn in self.turns if text in turn.versions):
            turn.edited = True
            if original:
                turn.add_version(original)
            else:
                self.redact_to_compare = self._redact
        self._selections = {}

    def is_request(self, carried: object, stand_in: str) -> bool:
        """Whether an agent's copy is the user's request, in any of its forms."""
        turn = self.asked(stand_in)
        if isinstance(carried, str) and self.redact_to_compare is not None:
            carried = self.redact_to_compare(carried)
        return carried in turn.versions

    def scrub(self, text: str) -> str:
        """Put each turn's redacted form in place of any copy of the original in ``text``."""
        if self._redact is None and not self._edits:
            return text
        for turn in (self.request, *self._stand_ins.values(), *self.earlier):
            if turn.original.strip() and turn.text != turn.original:
                text = text.replace(turn.original.strip(), turn.text.strip())
        return text

    def identity(self, turns: Iterable[UserTurn]) -> list[Any]:
        """Return the original words and attachments that may be restored, for a cache key.

        The redacted words won't do, because two users' words may be the same once redacted.
        """
        said = [turn.original for turn in (*turns, *self._stand_ins.values(), self.request)]
        return [said, [_described(part) for part in self.attachments]]


def _described(value: Any) -> Any:
    """Return a part as plain data. Some classes shorten or hide their bytes in their repr."""
    if isinstance(value, Mapping):
        return {str(key): _described(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_described(item) for item in value]
    if isinstance(value, io.BytesIO):
        return repr(value.getvalue())
    return _described(vars(value)) if _is_record(value) else repr(value)


def _is_record(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, (Enum, type, io.IOBase))


def check_words(text: str, earlier: Iterable[str]) -> tuple[str, ...]:
    """Check a request's words, and return its earlier turns."""
    if not isinstance(text, str):
        raise ConfigurationError(f"A request is the user's words as a str, not {type(text)}.")
    if isinstance(earlier, str) or not isinstance(earlier, Iterable):
        raise ConfigurationError("`earlier` is a list of the user's previous turns.")
    turns = tuple(earlier)
    if not all(isinstance(turn, str) for turn in turns):
        raise ConfigurationError("Each of the `earlier` turns must be a str.")
    return turns


def check_length(text: str, mode: Mode) -> None:
    if len(text) > MAX_CHARACTERS and mode == "enforce":
        raise ValueError(f"A request may have at most {MAX_CHARACTERS:,} characters.")
