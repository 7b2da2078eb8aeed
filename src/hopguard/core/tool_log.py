"""Which tools a request has called: for conditions on ``ran`` and ``started``, and for loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hopguard.core.budget import Activity
from hopguard.core.constraints import matches
from hopguard.core.corrections import advise, call_something_else
from hopguard.core.errors import ToolLoopDetected, Violation, quote
from hopguard.core.handoffs import fingerprint
from hopguard.core.paths import Repeats
from hopguard.core.turns import AgentTurn, ModelTurn

MAX_KNOWN_CALLS = 4096  # older calls are forgotten, so a longer cycle isn't seen
_HASH_BYTES = 12
_clock = itertools.count(1)


def now() -> int:
    """Return the next tick of a counter, which only tells which of two events came first."""
    return next(_clock)


def hash_of(tool: str, arguments: Any) -> bytes:
    """Hash a call so that identical calls match. Empty if the arguments aren't plain data."""
    return (fingerprint([tool, arguments]) or b"")[:_HASH_BYTES]


class ToolRules(NamedTuple):
    max_repeats: int | None
    repeatable: tuple[str, ...]
    inherited: bool  # a delegate may call only what its callers may

    def stricter(self, other: ToolRules) -> ToolRules:
        """Combine two services' rules. Each knows which of its tools poll, so keep both lists."""
        repeats = (n for n in (self.max_repeats, other.max_repeats) if n is not None)
        repeatable = tuple(dict.fromkeys((*self.repeatable, *other.repeatable)))
        return ToolRules(min(repeats, default=None), repeatable, self.inherited or other.inherited)


class NewCall(NamedTuple):
    activity: Activity | None
    counts: Repeats
    key: tuple[str, bytes] | None  # None if its arguments aren't plain data


class ToolLog:
    """The tools that a request has called. It holds names and hashes, and never an argument."""

    def __init__(self) -> None:
        self.started: set[str] = set()
        self.ran: set[str] = set()
        self.losses = 0  # how often a pause or a service failed to pass on its lists of tools
        self.known: dict[bytes, int] = {}  # each call's hash, and when it was last counted
        # The latest new call, until we know whether it did work or only passed work to an agent.
        self.unsettled: NewCall | None = None

    def settle(self, *, progress: bool) -> None:
        """Count the latest new call. If it is ``progress``, it clears the counts before it."""
        new, self.unsettled = self.unsettled, None
        if new is not None and progress:
            new.counts.progressed()
        if new is not None and new.key is not None:
            new.counts.add(new.key, 1)

    def take_in(self, started: Iterable[str] | None, ran: Iterable[str] | None) -> None:
        """Add the lists from before a pause or from another process. ``None`` means lost."""
        self.started.update(started or ())
        self.ran.update(ran or ())
        self.losses += started is None or ran is None

    def remember(self, call: bytes, moment: int = 0) -> None:
        self.known.pop(call, None)
        self.known[call] = moment
        if len(self.known) > MAX_KNOWN_CALLS:
            del self.known[next(iter(self.known))]

    def count(
        self,
        rules: ToolRules,
        turn: AgentTurn | None,
        model_turn: ModelTurn | None,
        branch: Repeats,
        names: Sequence[str],
        call: bytes,
        made_at: int | None,
        activity: Activity | None,
    ) -> Violation | None:
        """Count one call by its `hash_of`, and return a violation if it makes a loop.

        ``made_at`` is when it was asked for, if that was some time before it came to the gate.
        ``activity`` stands for the call while it runs. One that will never run has none.
        """
        if rules.max_repeats is None or any(matches(name, rules.repeatable) for name in names):
            return None
        self.settle(progress=True)
        counts = asked_on(turn, model_turn, branch).calls
        key = turn.agent if turn else "", call
        if model_turn is not None:
            beside = call in model_turn.calls
            if len(model_turn.calls) < MAX_KNOWN_CALLS:
                model_turn.calls.add(call)
        else:
            beside = made_at is not None and made_at < self.known.get(call, 0)
        if activity is not None:
            activity.counted = counts, key
        if call not in self.known:
            self.unsettled = NewCall(activity, counts, key if call else None)
            if call:
                self.remember(call, now())
            if activity is None:
                self.settle(progress=True)
            return None
        if not (beside and counts.count(key)):
            counts.add(key, 1)
            self.remember(call, now())
        if counts.count(key) <= rules.max_repeats:
            return None
        loop = ToolLoopDetected(
            f"{quote(turn.agent) if turn else 'This code'} is in a loop: it has already made the "
            f"very same call of {quote(names[0])} max_tool_repeats={rules.max_repeats} times, with "
            "no new call in between. If that tool polls, add it to Guard(repeatable=[...]).",
            tool=names[0],
        )
        return advise(loop, call_something_else(names[0]))


def asked_on(turn: AgentTurn | None, model_turn: ModelTurn | None, branch: Repeats) -> Repeats:
    """Return the branch where a call counts: its model's, whichever task runs the tool."""
    if model_turn is None:
        return branch
    if model_turn.branch is None:
        return turn.repeats if turn else branch
    return model_turn.branch if branch.is_under(model_turn.branch) else branch
