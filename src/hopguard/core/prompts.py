"""Checking the prompt that an agent really gets, and restoring what is missing from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from hopguard.core import edits, history, layouts, messages, verbatim
from hopguard.core.draft import Draft
from hopguard.core.errors import RequestAltered, Violation, quote
from hopguard.core.formats.base import ChatMessage, MessageFormat
from hopguard.core.formats.detect import DetectedFormat
from hopguard.core.layouts import MergedLayout, Placed
from hopguard.core.ledger import Ledger
from hopguard.core.options import Reading
from hopguard.core.phrases import absent
from hopguard.core.turns import AgentTurn
from hopguard.core.words import NOTHING, UserTurn

Status = Literal["present", "restored", "missing", "withheld", "unchecked"]


class Delivery(NamedTuple):
    """What the caller knows about how a message list reaches its model, beyond the list itself."""

    format: MessageFormat | None = None  # set by an adapter; it also selects the merged layout
    instructions: str | None = None  # a system prompt that is kept outside the list
    handed: int | None = None  # how many messages the agent started with
    kept: int = 0  # how many of them the provider already holds
    separate: bool = False  # use the separate layout, even if the guard's layout is "merged"


BARE = Delivery()


class Review(NamedTuple):
    """The prompt that an agent should get, and what the guard did to produce it."""

    prompt: Any  # the very object that came in, if nothing had to change
    instructions: str | None
    status: Status
    violations: Sequence[Violation] = ()
    added: int = 0  # characters
    added_words: bool = False
    lost_attachments: bool = False


def review(ledger: Ledger, turn: AgentTurn, prompt: Any, delivery: Delivery = BARE) -> Review:
    """Check a string or a message list, and return what the agent is to get in its place."""
    reading = ledger.policy.reading(turn.agent, turn.own)
    if reading.verbatim == "withhold":
        ledger.words.withheld_from.add(turn.agent)
    if isinstance(prompt, str):
        result = _review_text(ledger, turn, prompt, reading)
    elif delivery.format is not None or messages.is_chat(prompt):
        result = _ChatReview(ledger, turn, prompt, delivery, reading).result()
    else:
        lacks = reading.verbatim == "require" and not turn.first
        return Review(prompt, None, "unchecked", _lacking(ledger, turn) if lacks else ())
    if result.added or result.prompt is not prompt:
        ledger.note_shared(words=result.added_words)
    return result


def take_attachments(ledger: Ledger, items: Sequence[Any], format: MessageFormat) -> None:
    """Keep the images and files of the request, if it is the last user message of ``items``."""
    if last := messages.last_turn(items, format):
        item, message = last
        if message.text in ("", *ledger.words.request.versions):
            own = format.of(item)
            ledger.words.attach(own.attachments(item), own)


def wanted_turns(ledger: Ledger, turn: AgentTurn, reading: Reading) -> list[UserTurn]:
    """Return the turns that this agent is to have, the request last."""
    if reading.verbatim in ("withhold", "off"):
        return []
    return ledger.words.selection(turn.message.stand_in, reading.earlier_turns).turns


def locate(ledger: Ledger, turns: Sequence[UserTurn], chat: Sequence[ChatMessage]) -> list[int]:
    """Return the index of the user message that holds each turn in any of its forms, or -1."""
    places = messages.locate([one.text for one in turns], chat)
    if -1 in places and (redact := ledger.words.redact_to_compare):
        chat = [m._replace(text=redact(m.text)) if m.is_users else m for m in chat]
        places = messages.locate([one.text for one in turns], chat)
    others = [(n, form) for n, at in enumerate(places) if at < 0 for form in turns[n].other_forms]
    if others:
        for (n, _), at in zip(others, messages.locate([f for _, f in others], chat), strict=True):
            places[n] = max(places[n], at)
    return places


def _review_text(ledger: Ledger, turn: AgentTurn, prompt: str, reading: Reading) -> Review:
    merged, mode = ledger.policy.layout == "merged", reading.verbatim
    if mode == "off" or (turn.first and not merged):
        return Review(prompt, None, "unchecked")
    rules, text = ledger.constraints.rendered, prompt
    if merged and not any(verbatim.HEADER in one.original for one in ledger.restorable(turn)):
        text = verbatim.without_blocks(text)
    if turn.first or mode == "withhold":
        (turns, texts, plain), whole = NOTHING, _status(True, reading, False)
    else:
        turns, texts, plain = ledger.words.selection(turn.message.stand_in, reading.earlier_turns)
        whole = "present"
    places = verbatim.locate(texts, text)
    if not plain and -1 in places:
        texts = list(texts)
        forms = [(n, form) for n, one in enumerate(turns) for form in one.other_forms]
        _find_again(forms, text, texts, places)
        if -1 in places and (redact := ledger.words.redact_to_compare):
            _find_again(list(enumerate(texts)), redact(text), texts, places)
    if mode == "require" and _is_lacking(ledger, turn, turns, places):
        return Review(prompt, None, "missing", _lacking(ledger, turn))
    lost = -1 in places
    rules = verbatim.missing_constraints(rules, text) if rules else ""
    if lost or (rules and not merged):
        text = verbatim.restore_text(text, texts, places, "" if merged else rules)
    if rules and merged:
        text = verbatim.GAP.join(filter(None, [rules, text]))
    if text == prompt:
        return Review(prompt, None, whole)
    return Review(text, None, "restored" if lost else whole, (), len(text) - len(prompt), lost)


def _find_again(
    forms: list[tuple[int, str]], prompt: str, texts: list[str], places: list[int]
) -> None:
    """Search ``prompt`` for other forms of the turns that haven't been found yet.

    ``forms`` holds (turn number, text) pairs. A turn's first match goes in ``texts`` and
    ``places``.
    """
    gone, hint = absent([form for n, form in forms if places[n] < 0], prompt), 0
    for n, form in forms:
        if places[n] >= 0 or form in gone:
            continue
        if (at := verbatim.find_near(form, prompt, hint)) >= 0:
            texts[n], places[n], hint = form, at, at


class _ChatReview:
    def __init__(
        self,
        ledger: Ledger,
        turn: AgentTurn,
        prompt: Sequence[Any],
        delivery: Delivery,
        reading: Reading,
    ) -> None:
        self._ledger, self._turn, self._prompt = ledger, turn, prompt
        self._delivery, self._reading = delivery, reading
        self._format = delivery.format or DetectedFormat(prompt)
        chosen = ledger.policy.layout == "merged" and not delivery.separate
        self._merged = chosen or delivery.format is not None or self._format.always_merged
        self._handed = delivery.handed
        self._attached = False

    def result(self) -> Review:
        ledger, turn, reading, delivery = self._ledger, self._turn, self._reading, self._delivery
        draft = Draft(self._prompt, self._format, delivery.instructions, delivery.kept)
        if delivery.format is not None:
            edits.notice(ledger.words, ledger.restorable(turn), reversed(draft.chat))
        filtered = self._filtered()
        if filtered is not None:
            draft.refill(filtered)
        size, first = draft.size(), turn.first and filtered is None
        placed: list[Placed] = []
        lost_attachments = False
        if reading.verbatim != "off":
            count, merged = len(draft.chat), self._merged
            keep = "" if merged else ledger.constraints.rendered
            request = ledger.words.asked(turn.message.stand_in)
            typed = [request, *(t for t in ledger.words.earlier if not verbatim.is_block(t.text))]
            stored = layouts.drop_stored_blocks(draft, typed, keep, merged=merged)
            if self._handed is not None:
                self._handed -= count - len(draft.chat)
            turns = [] if first else wanted_turns(ledger, turn, reading)
            places = locate(ledger, turns, draft.chat)
            if reading.verbatim == "require" and _is_lacking(ledger, turn, turns, places):
                violations = _lacking(ledger, turn)
                return Review(self._prompt, delivery.instructions, "missing", violations)
            placed = [
                Placed(one, at, one is request) for one, at in zip(turns, places, strict=True)
            ]
            if merged or stored or not first:
                lost_attachments = self._restore(draft, placed, attach=not first)
        draft.mend_start()
        same = filtered is None and _same(draft.items, self._prompt)
        lost = any(one.at < 0 for one in placed)
        return Review(
            self._prompt if same else draft.items,
            draft.instructions,
            _status(first or reading.verbatim == "off", reading, lost),
            (),
            max(draft.size() - size, 0),
            lost or self._attached,
            lost_attachments,
        )

    def _filtered(self) -> list[Any] | None:
        """Run the agent's history filter on the messages it started with, not on those it added."""
        keep, format = self._reading.history, self._format
        if keep is None or self._ledger.policy.mode != "enforce" or self._delivery.kept:
            return None
        handed = self._prompt[: self._handed]
        shown = [format.as_chat(item) for item in handed]
        native = dict(zip(map(id, shown), handed, strict=True))
        left = [
            native[id(m)] if id(m) in native else format.from_chat(m) for m in keep(list(shown))
        ]
        mended = history.mend(handed, left, format)
        added = self._prompt[len(handed) :]
        self._handed = len(mended)
        return history.keep_pairs([*mended, *added], format, set()) if added else mended

    def _restore(self, draft: Draft, placed: list[Placed], *, attach: bool) -> bool:
        """Restore what is missing. Return whether any attachments couldn't be added."""
        ledger, words = self._ledger, self._ledger.words
        if not self._merged:
            at = layouts.separate(draft, placed, ledger.constraints)
            return attach and not self._attach(draft, at)
        layout = MergedLayout(draft, self._handed, labels=self._delivery.format is not None)
        at = placed[-1].at if placed else -1
        if any(one.at < 0 for one in placed):
            earlier = {form for one in words.earlier for form in one.versions}
            at = layout.add_words(placed, earlier, ledger.anchors_of(self._turn.agent))
        lost = attach and not self._attach(draft, at)
        layout.add_constraints(ledger.constraints)
        return lost

    def _attach(self, draft: Draft, at: int) -> bool:
        words, reading = self._ledger.words, self._reading
        source = words.attachment_format
        if source is None or not reading.attachments or reading.verbatim == "withhold":
            return True
        read = draft.items[messages.first_read(draft.chat) :]
        held = [part for item in read for part in draft.format.of(item).attachments(item)]
        if not (missing := [part for part in words.attachments if part not in held]):
            return True
        if not words.request.text.strip() or not draft.takes_text(at):
            head, end = draft.bounds()
            turns = (i for i in reversed(range(head, end)) if messages.opens_turn(draft.chat[i]))
            at = next(turns, -1)
            if not draft.takes_text(at):
                at = draft.put(head, layouts.REQUEST_LABEL)
        self._attached = draft.attach(at, missing, source)
        return self._attached


def _same(items: Sequence[Any], others: Sequence[Any]) -> bool:
    pairs = zip(items, others, strict=False)
    return len(items) == len(others) and all(a is b or a == b for a, b in pairs)


def _status(unchecked: bool, reading: Reading, lost: bool) -> Status:
    if reading.verbatim == "withhold":
        return "withheld"
    return "unchecked" if unchecked else "restored" if lost else "present"


def _is_lacking(ledger: Ledger, turn: AgentTurn, turns: list[UserTurn], places: list[int]) -> bool:
    """Whether the prompt lacks the user's request, and a sender is to blame for that.

    No sender is to blame if the app edited the request, or if the guard withheld it from an agent
    on the path.
    """
    request = ledger.words.asked(turn.message.stand_in)
    if not turns or turns[-1] is not request or places[-1] >= 0:
        return False
    return not request.edited and ledger.words.withheld_from.isdisjoint(turn.node.names())


def _lacking(ledger: Ledger, turn: AgentTurn) -> list[Violation]:
    source = f" from {quote(turn.sender)}" if turn.sender else ""
    violation = RequestAltered(
        f"The prompt that {quote(turn.agent)} got{source} (hop {turn.node.hop}) lacks the user's "
        'exact words, and verbatim="require". Put hopguard.current().request in it (in a user '
        'message, if it is a list), or let the guard do so with verbatim="restore".'
    )
    return ledger.record([violation], turn.sender, turn.agent, turn.node)
