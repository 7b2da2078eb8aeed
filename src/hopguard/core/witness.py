"""Notes on each step of a request, so that another policy can judge it later from its spans.

A note holds counts, moments and the app's own names. Two identical calls get the same number, which
counts up from 1 in each request, so no argument, text or hash of one ever leaves the process.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from hopguard.core.budget import Activity, Usage
from hopguard.core.paths import Repeats
from hopguard.core.tool_log import MAX_KNOWN_CALLS, asked_on, now
from hopguard.core.turns import AgentTurn, Hop, ModelTurn

Note = dict[str, Any]
_MOST_SPANLESS = 16  # the most calls noted on the request's span, for lack of a span of their own


class Meter:
    """What a budget would have counted, and the least budget that passes every check so far."""

    def __init__(self) -> None:
        self.spent = Usage()
        self.model_calls = self.tokens = self.milliseconds = 0
        self._began = time.monotonic()

    def check(self, *, model: bool) -> None:
        """Raise the least budget to pass here. A model call needs one call and one token more."""
        self.model_calls = max(self.model_calls, self.spent.model_calls + model)
        self.tokens = max(self.tokens, self.spent.tokens + model)
        self.milliseconds = round((time.monotonic() - self._began) * 1000)


class Witness:
    """Takes one request's notes. Call it with the ledger's lock held.

    Runs that would share a budget share a ``meter``.
    """

    def __init__(self, meter: Meter | None) -> None:
        self.meter = meter or Meter()
        self.picks: WeakKeyDictionary[AgentTurn, set[str]] = WeakKeyDictionary()
        self._counted = Usage()
        self._start = now()
        self._steps = self._left_out = 0
        self._labels = itertools.count(1)
        self._numbers = itertools.count(1)
        self._calls: dict[bytes, int] = {}
        self._running: dict[int | None, list[Activity]] = {}  # by task or thread
        self._spanless: list[Note] = []

    def moment(self) -> int:
        return now() - self._start

    def count(self, usage: Usage) -> None:
        """Bring the meter up to the request's ``usage``."""
        spent, counted = self.meter.spent, self._counted
        spent.model_calls += usage.model_calls - counted.model_calls
        spent.tool_calls += usage.tool_calls - counted.tool_calls
        spent.tokens += usage.tokens - counted.tokens
        self._counted = Usage(usage.model_calls, usage.tool_calls, usage.tokens)

    def step(self, hops: int) -> Note:
        """Return a note of when a step came, and what the request had used by then."""
        self._steps += 1
        meter = self.meter
        used = [hops, meter.spent.tool_calls, meter.model_calls, meter.tokens]
        return {"at": self.moment(), "used": used}

    def hop(self, hop: Hop, hops: int, times: int, picked: bool, listed: bool) -> Note:
        """Return the note on a hop.

        ``times`` is how often its sender has now said this. ``listed`` says that a framework listed
        the possible receivers.
        """
        note = self.step(hops)
        if times > 1:
            note["times"] = times
        if picked or (hop.sender.can_be_told and not hop.fixed):
            note["picked"] = True
        if not hop.known:
            note["unknown"] = "app" if listed else "guard"
        if hop.sender.model_turn is not None:
            note["turn"] = self._label(hop.sender.model_turn)
        return note

    def call(
        self,
        hops: int,
        names: Sequence[str],
        call: bytes,
        made_at: int | None,
        activity: Activity | None,
    ) -> Note:
        """Return the note on a tool call.

        ``call`` is its hash, or empty if it has none. A call with no ``activity`` has no span.
        """
        note = self.step(hops)
        if call:
            note["call"] = self._calls[call] = self._calls.pop(call, 0) or next(self._numbers)
            if len(self._calls) > MAX_KNOWN_CALLS:
                del self._calls[next(iter(self._calls))]
        if made_at is not None:
            note["made"] = made_at - self._start
        if activity is not None:
            activity.note = note
            self._running.setdefault(activity.runs_in, []).append(activity)
        elif len(self._spanless) < _MOST_SPANLESS:
            note["tool"] = names[0]
            self._spanless.append(note)
        else:
            self._left_out += 1
        return note

    def place(
        self,
        turn: AgentTurn | None,
        model_turn: ModelTurn | None,
        branch: Repeats,
        names: Sequence[str],
    ) -> Note:
        """Where a call counts towards a loop: its branch, and the model turn that asked for it."""
        # List the branch and its ancestors, up to the first that an earlier note has named.
        labels = []
        for above in asked_on(turn, model_turn, branch).lineage():
            known = above.label
            labels.append(self._label(above))
            if known:
                break
        note: Note = {"branch": labels}
        if model_turn is not None:
            note["turn"] = self._label(model_turn)
            ranks = (n for n, name in enumerate(model_turn.asked, 1) if name in names)
            if rank := next(ranks, 0):
                note["rank"] = rank
        return note

    def settled(self, activity: Activity, *, progress: bool) -> None:
        """Note that a call has ended or, if ``progress`` is false, only passed work to an agent."""
        running = self._running.get(activity.runs_in, [])
        if activity.note is not None and activity in running:
            running.remove(activity)
            if not running:
                del self._running[activity.runs_in]
            if not progress:
                activity.note["passed"] = self.moment()

    def delegated(self, caller: AgentTurn, runs_in: int) -> None:
        for activity in [one for one in self._running.get(runs_in, ()) if one.turn is caller]:
            self.settled(activity, progress=False)

    def ending(self, hops: int, carried: bool) -> Note:
        """Return the request's last note.

        ``carried`` says that part of the request ran before a pause, or in another process.
        """
        note = {"spans": self._steps - len(self._spanless) - self._left_out, **self.step(hops)}
        note["milliseconds"] = self.meter.milliseconds
        if self._left_out:
            note["left_out"] = self._left_out
        if carried:
            note["carried"] = True
        if self._spanless:
            note["spanless"] = self._spanless
        return note

    def _label(self, thing: Repeats | ModelTurn) -> int:
        thing.label = thing.label or next(self._labels)
        return thing.label
