"""Where the constraints and the missing words go in a message list: the two layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hopguard.core.constraints import ConstraintSet
from hopguard.core.draft import Draft
from hopguard.core.formats.base import ChatMessage
from hopguard.core.messages import LEFT_OUT, opens_turn
from hopguard.core.verbatim import GAP, HEADER, is_block, missing_constraints, without_blocks
from hopguard.core.words import UserTurn

EARLIER_LABEL = "Earlier from the user, as background only:"
REQUEST_LABEL = "The user's request:"
TASK_LABEL = "Your task:"


class Placed(NamedTuple):
    """One turn that the agent is to have."""

    turn: UserTurn
    at: int  # the index of the message that holds it, or -1
    is_request: bool

    @property
    def label(self) -> str:
        return REQUEST_LABEL if self.is_request else EARLIER_LABEL

    def labelled(self) -> str:
        return f"{self.label}\n{self.turn.text}"


def drop_stored_blocks(draft: Draft, turns: Sequence[UserTurn], keep: str, *, merged: bool) -> bool:
    """Remove constraint blocks that the app stored in its history, except one copy of ``keep``.

    Text that the user typed is never touched. Returns whether any blocks were found.
    """
    found = False
    quoting = (turn for turn in turns if HEADER in "\n".join(turn.versions))
    typed = {form for turn in quoting for form in turn.forms if HEADER in form}
    if merged and draft.instructions:
        draft.instructions = without_blocks(draft.instructions)
    for index in reversed(range(draft.kept, len(draft.chat))):
        message, item = draft.chat[index], draft.items[index]
        if HEADER not in message.text or message.role not in ("user", "system"):
            continue
        if any(form in message.text for form in typed):
            continue
        format = draft.format.of(item)
        alone = is_block(message.text) and not format.parts(format.with_texts(item, lambda _: ""))
        if not (merged or (alone and message.role == "user")):
            continue
        found = True
        if message.text == keep:
            keep = ""
        elif alone and _holds_a_place(draft.chat, index):
            draft.replace(index, format.with_texts(item, lambda _: LEFT_OUT))
        elif alone:
            draft.remove(index)
        else:
            draft.replace(index, format.with_texts(item, without_blocks))
    return found


def _holds_a_place(chat: Sequence[ChatMessage], index: int) -> bool:
    """Whether the assistant would speak first, last or twice in a row without this message."""
    before = chat[index - 1].role if index else "system"
    after = chat[index + 1].role if index + 1 < len(chat) else None
    if chat[index].role != "user" or before in ("user", "tool") or after == "user":
        return False
    return "assistant" in (before, after)


def separate(draft: Draft, placed: Sequence[Placed], constraints: ConstraintSet) -> int:
    """Give each missing text its own user message. Return the index of the request's message.

    Messages are inserted only at the head of the list or at the start of a user's turn. That keeps
    them in order, and never separates a tool call from its result.
    """
    chat, (head, end) = draft.chat, draft.bounds()
    told = [draft.instructions or "", *(m.text for m in chat if m.role in ("user", "system"))]
    rules = missing_constraints(constraints.rendered, "\n".join(told))
    inserts, cursor = [], head
    for turn, at, _ in placed:
        if at < 0:
            inserts.append((cursor, turn.text))
        elif at >= cursor:
            cursor = next((i for i in range(at + 1, end) if opens_turn(chat[i])), end)
    is_lost = bool(placed) and placed[-1].at < 0
    request = cursor + len(inserts) - 1 if is_lost else placed[-1].at if placed else -1
    if rules:
        # If the request is already there, use the head, so that the last message stays last.
        inserts.append((cursor if is_lost else head, rules))
    if not is_lost:
        request += sum(index <= request for index, _ in inserts)
    inserts.sort(key=lambda pair: pair[0])
    _insert_users(draft, inserts)
    return request


def _insert_users(draft: Draft, inserts: Sequence[tuple[int, str]]) -> None:
    """Insert a user message at each index, rebuilding the list once so nothing moves twice."""
    items, chat = draft.items, draft.chat
    draft.items, draft.chat, start = [], [], 0
    for index, text in inserts:
        draft.items += items[start:index]
        draft.chat += chat[start:index]
        draft.insert_user(len(draft.chat), text)
        start = index
    draft.items += items[start:]
    draft.chat += chat[start:]


class MergedLayout:
    """Merges each missing text into a nearby message, so the list keeps its shape and its start."""

    def __init__(self, draft: Draft, handed: int | None, *, labels: bool) -> None:
        self._draft = draft
        self._labels = labels
        self._head, self._end = draft.bounds()
        # Ignore the messages that the agent added after it started. They aren't tasks, and must not
        # change where the user's words go.
        if handed is not None and any(map(opens_turn, draft.chat[self._head : handed])):
            self._end = min(self._end, handed)

    def add_words(
        self, placed: Sequence[Placed], earlier: set[str], anchors: dict[int, tuple[int, str]]
    ) -> int:
        """Add the missing turns, and return the index of the message that holds the request.

        ``earlier`` has the texts of the user's other turns. ``anchors`` has where each turn went in
        this agent's last prompt, and is updated.
        """
        draft, chat = self._draft, list(self._draft.chat)
        located = {at for _, at, _ in placed if at >= 0}
        own = {i for i, m in enumerate(chat) if m.is_users and m.text in earlier} | located
        tasks = [i for i in range(self._head, self._end) if self._starts_task(i, own)]
        # For each turn, the index of the last older turn that is already in the list.
        floors, floor = [], -1
        for _, at, is_request in placed:
            floors.append(max([floor, *own]) if is_request else floor)
            floor = max(floor, at)
        joined: dict[int, list[Placed]] = {}
        labels = {form: one.label for one in placed for form in one.turn.forms}
        following: int | None = None  # where the next turn is
        for one, floor in zip(placed[::-1], floors[::-1], strict=True):
            index = one.at
            if index < 0:
                last, text = anchors.get(id(one.turn), (-1, ""))
                if self._head <= last < len(chat) and chat[last].text == text:
                    index = last
                else:
                    index = self._spot(tasks, floor, following)
                joined.setdefault(index, []).append(one)
                if index < len(chat):
                    anchors[id(one.turn)] = index, chat[index].text
            following = index
        request = placed[-1].at if placed else -1
        for index in sorted(joined, reverse=True):
            size, group = len(draft.chat), joined[index][::-1]
            at = draft.put(index, self._render(group, index, chat, labels))
            if group[-1] is placed[-1]:
                request = at
            elif at <= request:
                request += len(draft.chat) - size
        return request

    def add_constraints(self, constraints: ConstraintSet) -> None:
        draft = self._draft
        held = "\n".join(message.text for message in draft.chat[: draft.kept])
        shared, own = (missing_constraints(text, held) for text in constraints.rendered_apart)
        if shared and not draft.insert_system(shared):
            own = missing_constraints(constraints.rendered, held)
        if own:
            # The head is the one place that stays the same however the list grows.
            draft.put(draft.bounds()[0], own)

    def _starts_task(self, index: int, own: set[int]) -> bool:
        """Whether message ``index`` is a task, and the message before it is not."""
        return self._is_task(index, own) and not self._is_task(index - 1, own)

    def _is_task(self, index: int, own: set[int]) -> bool:
        if index < self._head or index in own:
            return False
        message = self._draft.chat[index]
        return opens_turn(message) and message.text != LEFT_OUT and self._draft.takes_text(index)

    def _spot(self, tasks: list[int], floor: int, following: int | None) -> int:
        """Return the index before which a turn goes: after ``floor``, and up to ``following``."""
        while tasks and following is not None and tasks[-1] >= following:
            tasks.pop()
        # Without labels, each turn joins a different task, as it did when it was the request.
        if tasks and tasks[-1] > floor and (following is None or not self._labels):
            return tasks[-1]
        if following is not None:
            return max(following, self._head)
        chat = self._draft.chat
        if floor < self._head:
            return self._head
        # Some providers take no user message straight after a tool's result.
        return self._end if _is_answer(chat[self._end - 1]) else floor + 1

    def _render(
        self, group: list[Placed], index: int, chat: list[ChatMessage], labels: dict[str, str]
    ) -> str:
        """Return the text for ``group``. ``labels`` maps each form of a turn to its label."""
        if not self._labels:
            return GAP.join(one.turn.text for one in group)
        texts = [one.labelled() for one in group]
        joins = self._draft.takes_text(index) and index < len(chat)
        if joins and opens_turn(chat[index]) and chat[index].text != LEFT_OUT:
            texts.append(labels.get(chat[index].text, TASK_LABEL))
        return GAP.join(texts)


def _is_answer(message: ChatMessage) -> bool:
    return message.role == "assistant" and not message.calls
