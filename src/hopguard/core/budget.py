"""What a whole request may spend, and what it has spent."""

from __future__ import annotations

import dataclasses
import math
import threading
import time
from collections.abc import Collection, Hashable, Iterator
from typing import Any, Literal

from hopguard.core.corrections import NO_TOOL_CALLS, advise
from hopguard.core.errors import BudgetExceeded, ConfigurationError, Violation
from hopguard.core.paths import Repeats
from hopguard.core.turns import AgentTurn

CallKind = Literal["tool_calls", "model_calls"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """What one request may use, across all of its agents, branches and services.

    Each limit is optional. Once one is spent, the guard raises `BudgetExceeded` before the next
    call starts. It never interrupts a call.

    Args:
        tool_calls: Tool calls that the guard lets through.
        model_calls: Calls of the agents' models.
        tokens: Input and output tokens, as the provider reports them.
        seconds: Time since the request began, not counting pauses.

    Raises:
        ConfigurationError: A limit is negative, or has the wrong type.
    """

    tool_calls: int | None = None
    model_calls: int | None = None
    tokens: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds = (int, float) if name == "seconds" else int
            is_number = isinstance(value, kinds) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 <= value < math.inf):
                wanted = "a number" if name == "seconds" else "a whole number"
                raise ConfigurationError(
                    f"A budget's `{name}` must be {wanted}, 0 or more, not {value!r}."
                )

    def _stricter(self, other: Budget) -> Budget:
        pairs = ((name, (value, vars(other)[name])) for name, value in vars(self).items())
        least = {
            name: min((n for n in both if n is not None), default=None) for name, both in pairs
        }
        return Budget(**least)


@dataclasses.dataclass(slots=True)
class Usage:
    model_calls: int = 0
    tool_calls: int = 0
    tokens: int = 0

    def add(self, other: Usage) -> None:
        self.model_calls += other.model_calls
        self.tool_calls += other.tool_calls
        self.tokens += other.tokens

    def beyond(self, other: Usage) -> Usage:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Usage(*(max(ours - theirs, 0) for ours, theirs in pairs))


@dataclasses.dataclass(eq=False)
class Activity:
    """Something that takes time: a decorated agent, a tool, a model, or a wait for an approval."""

    kind: Literal["agent", "tool", "model", "approval"]
    turn: AgentTurn | None
    runs_in: int | None = None  # the id of the task or thread, for a tool or a wait
    counted: tuple[Repeats, Hashable] | None = None  # where a tool call counts towards a loop
    note: dict[str, Any] | None = None  # the witness's note on a tool call


class Purse:
    """A budget, and the spending against it. A nested run with its own request shares it."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.spent = Usage()
        self._lock = threading.RLock()
        self._activities: set[Activity] = set()
        self._waits: set[Activity] = set()  # the activities that are waits for an approval
        self._began = time.monotonic()  # backdated by the time spent in other processes
        self._seconds = 0.0  # the time counted up to `_since`
        self._since: float | None = self._began  # None while the clock stands still

    def tighten(self, budget: Budget) -> None:
        self.budget = self.budget._stricter(budget)

    def seconds(self) -> float:
        with self._lock:
            return self._seconds + (0 if self._since is None else time.monotonic() - self._since)

    def stood_still(self) -> float:
        """Return how long the clock has stood still for approvals, in this process."""
        with self._lock:
            now = time.monotonic()
            running = 0 if self._since is None else now - self._since
            return round(max(now - self._began - self._seconds - running, 0), 3)

    def excuse(self, turn: AgentTurn | None, waited: float, least: float) -> None:
        """Take off the clock the time that a service called by ``turn`` ``waited`` for approvals.

        Nothing comes off if other work is going on. The clock never drops below ``least``, the
        service's own reading, since parallel calls may have shared one wait.
        """
        with self._lock:
            held_up = {turn, *_callers(turn)}
            if all(one.turn in held_up or one in self._waits for one in self._activities):
                self._seconds -= max(min(waited, self.seconds() - least), 0)

    def add(self, usage: Usage) -> None:
        with self._lock:
            self.spent.add(usage)

    def catch_up(self, spent: Usage, seconds: float) -> None:
        """Take in what was spent before a pause, or in another process."""
        with self._lock:
            self.spent.add(spent.beyond(self.spent))
            more = max(seconds - self.seconds(), 0)
            self._seconds += more
            self._began -= more

    def refusal(self, kind: CallKind | None) -> Violation | None:
        """Return the violation if the budget has no room for a call of this ``kind``.

        With ``None``, check only the limits that stop all further work.
        """
        budget, spent, is_model = self.budget, self.spent, kind == "model_calls"
        would_use = {
            "seconds": 0 if budget.seconds is None else self.seconds(),
            "tokens": spent.tokens + is_model,
            "model_calls": spent.model_calls + is_model,
            "tool_calls": spent.tool_calls + 1 if kind == "tool_calls" else 0,
        }
        for name, amount in would_use.items():
            if (limit := getattr(budget, name)) is not None and amount > limit:
                error = BudgetExceeded(
                    f"The request has spent its budget of {name}={limit}. Raise "
                    f"Budget({name}=...) if the run is healthy."
                )
                return advise(error, NO_TOOL_CALLS) if name == "tool_calls" else error
        return None

    def spend(self, kind: CallKind, *, anyway: bool) -> Violation | None:
        """Check and count in one step, so that parallel branches never overspend."""
        with self._lock:
            refusal = self.refusal(kind)
            if refusal is None or anyway:
                self.spent.add(Usage(**{kind: 1}))
            return refusal

    def start(self, activity: Activity) -> Activity:
        if self.budget.seconds is not None:
            with self._lock:
                self._activities.add(activity)
                if activity.kind == "approval":
                    self._waits.add(activity)
                self._wind()
        return activity

    def stop(self, activity: Activity) -> None:
        with self._lock:
            if activity in self._activities:
                self._activities.remove(activity)
                self._waits.discard(activity)
                self._wind()

    def _wind(self) -> None:
        """Stop the clock if every activity is held up by an approval, and otherwise run it."""
        waits = [one.turn for one in self._waits]
        callers = {caller for turn in waits for caller in _callers(turn)}
        held_up: dict[str, Collection[AgentTurn | None]]
        held_up = {"agent": {*waits, *callers}, "tool": callers, "approval": set(waits)}
        # A tool is held up too if a tool that it called is waiting.
        waiting = {one.runs_in for one in self._waits}
        idle = bool(waits) and all(
            one.turn in held_up.get(one.kind, ()) or one.runs_in in waiting
            for one in self._activities
        )
        self._seconds, self._since = self.seconds(), None if idle else time.monotonic()


def _callers(turn: AgentTurn | None) -> Iterator[AgentTurn]:
    while turn is not None and (turn := turn.position.branch.within) is not None:
        yield turn
