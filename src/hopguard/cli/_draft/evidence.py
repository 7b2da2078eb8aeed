"""What one guard's requests needed, summed up so that any one of them can be left out again."""

from __future__ import annotations

from collections import Counter, defaultdict

from hopguard.cli._draft.needs import Figure, ListKey, Needs, needs_of
from hopguard.cli._replay.recording import Recording
from hopguard.telemetry._chains.chain import TOOL_RULES


class Peak:
    """The two highest values of one figure."""

    def __init__(self) -> None:
        self.requests = 0
        self.most = self._second = 0
        self._example = 0, ""

    @property
    def trace_id(self) -> str:
        """The trace of the latest request that had the highest value."""
        return self._example[1]

    def add(self, value: int, seen: tuple[int, str]) -> None:
        if value >= self.most:
            self._example = max(seen, self._example) if value == self.most else seen
        self.requests += 1
        self.most, self._second, _ = sorted([self.most, self._second, value], reverse=True)

    def without(self, value: int | None) -> int:
        return self._second if value == self.most else self.most


class Evidence:
    def __init__(self, guard: str) -> None:
        self.guard = guard
        self.outcomes: Counter[str] = Counter()  # of the requests that were not healthy
        # These count healthy requests.
        self.healthy = self.handoffs_only = self.lost = 0
        self.peaks: dict[Figure, Peak] = defaultdict(Peak)
        self.has_list: Counter[tuple[str, ListKey]] = Counter()
        self.lists: dict[tuple[str, ListKey], Counter[str]] = defaultdict(Counter)
        self.repeated: Counter[str] = Counter()
        self.streamed: Counter[str] = Counter()
        self.forbidden: dict[str, set[str]] = defaultdict(set)  # tools that broke a rule, by agent
        # These are from every request.
        self.runs: Counter[str] = Counter()
        self.would_get_words: Counter[str] = Counter()
        self.got_words: Counter[str] = Counter()
        self.withheld: Counter[str] = Counter()
        self.in_code: set[tuple[str, str]] = set()  # lists that a decorator sets
        self.constraints: set[str] = set()
        self.outside = 0  # calls made outside any request

    def add(self, recording: Recording) -> None:
        self._add_steps(recording)
        if recording.outside:
            self.outside += sum(not one.step.failed for one in recording.steps)
        elif recording.healthy:
            self._add_healthy(recording, needs_of(recording))
        else:
            self.outcomes[recording.chain.outcome] += 1

    def _add_steps(self, recording: Recording) -> None:
        for one in recording.steps:
            step = one.step
            self.constraints.update(step.constraints)
            if step.violation in TOOL_RULES:
                self.forbidden[step.agent].add(step.name)
            if step.kind == "agent" and step.hop is not None:
                self.runs[step.name] += 1
                older = step.would_add is None and step.verbatim == "missing"
                self.would_get_words[step.name] += step.would_add_words or older
                self.got_words[step.name] += step.verbatim == "restored"
                self.withheld[step.name] += step.verbatim == "withheld"
                self.in_code.update((step.name, key) for key in (one.note.own if one.note else ()))

    def _add_healthy(self, recording: Recording, needs: Needs) -> None:
        self.healthy += 1
        self.handoffs_only += recording.handoffs_only
        self.lost += recording.lost
        for figure, value in needs.figures.items():
            self.peaks[figure].add(value, (recording.chain.start, recording.chain.trace_id))
        for key, names in needs.lists.items():
            self.has_list[key] += 1
            self.lists[key].update(names)
        self.repeated.update(needs.repeated)
        self.streamed.update(needs.streamed)
