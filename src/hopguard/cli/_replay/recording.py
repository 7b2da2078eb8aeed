"""One recorded request: its steps in the order in which the ledger met them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from hopguard.cli._archive import Archive
from hopguard.cli._replay.notes import StepNote, read_aliases, read_note
from hopguard.cli._sources import progress_bar
from hopguard.cli._summary import is_healthy
from hopguard.telemetry._chains.chain import Chain, Span, Step
from hopguard.telemetry._chains.forest import assemble


@dataclass(eq=False, slots=True)
class RecordedStep:
    step: Step
    note: StepNote | None
    seconds: float = 0  # since the request began
    inside: RecordedStep | None = None  # the nearest agent above it
    leads_on: bool = False  # other steps ran inside it
    spanless: bool = False  # a call that never came to the gate

    @property
    def names(self) -> tuple[str, ...]:
        return self.step.name, *read_aliases(self.step.aliases)

    @property
    def took_place(self) -> bool:
        """Whether the step happened: it reached the gate, and no rule or veto refused it."""
        vetoed = self.step.kind == "handoff" and self.step.failed
        return not (self.step.refused or vetoed or self.spanless)


class Recording:
    def __init__(self, chain: Chain, spans: dict[int, Span]) -> None:
        """``spans`` has the span of each step, by the step's ``id``."""
        self.chain = chain
        request = chain.request
        self.steps = list(_steps_of(chain, spans))
        ending = read_note(request.note) if request else None
        self.carried = bool(ending and ending.carried)
        """Part of it ran before a pause, or in another process."""
        self.handoffs_only = bool(request and request.handoffs_only)
        self.lost = self._lacks_spans(ending)
        noted = not self.lost and all(one.note for one in self.steps)
        self.ending = ending if noted else None
        """The request's own note, if every step has one too. Otherwise none is used."""
        if self.ending is not None:
            self.steps += map(_spanless, self.ending.spanless)
            self.steps.sort(key=lambda one: one.note.at if one.note else 0)
            self._forget_unsure_repeats(self.ending)
        else:
            self.steps.sort(key=lambda one: one.seconds)
            for one in self.steps:
                one.note = None
        self.counted = bool(self.ending and not (self.ending.left_out or self.handoffs_only))
        """Whether the notes show every repeat of a call or a handoff in this part."""
        whole = spans[id(request)] if request else None
        self.seconds = (whole.end - whole.start) / 1e9 if whole else 0
        self.outside = request is None and all(map(_is_outside, self.steps))
        """These are calls made outside any request."""
        self.healthy = is_healthy(chain) or (
            self.outside and not any(one.step.failed for one in self.steps)
        )

    def hides_calls(self, agent: RecordedStep) -> bool:
        """Whether a stream that the agent returned may have made, or asked for, a later call."""
        last = self._last_call
        if not (agent.note and agent.note.unread and last and last.note):
            return False
        return last.note.at > agent.note.at and last.inside is not agent

    @cached_property
    def _last_call(self) -> RecordedStep | None:
        return next((one for one in reversed(self.steps) if one.step.kind == "tool"), None)

    def _forget_unsure_repeats(self, ending: StepNote) -> None:
        """Ignore repeats where an unrecorded call may have come between, and broken the loop."""
        if self.handoffs_only or ending.left_out:
            last = 0 if self.handoffs_only else max((n.at for n in ending.spanless), default=0)
            for one in self.steps:
                if one.note is not None and one.note.at > last:
                    one.note.call = None

    def _lacks_spans(self, ending: StepNote | None) -> bool:
        request = self.chain.request
        if request is None:
            return True
        if request.handoffs_only:
            return sum(one.step.kind == "handoff" for one in self.steps) < request.depth
        if ending is not None:
            return len(self.steps) < ending.spans
        taken = [one.step for one in self.steps if one.took_place]
        entries = sum(step.kind == "agent" and step.hop == 0 for step in taken)
        hops = sum(step.kind == "handoff" for step in taken) + max(entries - 1, 0)
        calls = sum(step.kind == "tool" for step in taken)
        lacks_calls = request.spent is not None and calls < request.spent.tool_calls
        return hops < request.hops or lacks_calls


def recordings(archive: Archive, title: str) -> Iterator[Recording]:
    """Yields every request in the archive, under a progress bar with this title."""
    with progress_bar(title, archive.spans) as update:
        done = 0
        for spans in archive.spans_by_trace():
            by_step = {id(span.step): span for span in spans}
            for chain in assemble(spans):
                yield Recording(chain, by_step)
            done += len(spans)
            update(done, 0)


def _steps_of(chain: Chain, spans: dict[int, Span]) -> Iterator[RecordedStep]:
    above: list[RecordedStep] = []
    for level, step in chain.outline:
        del above[level:]
        one = RecordedStep(step, read_note(step.note), (spans[id(step)].start - chain.start) / 1e9)
        if above:
            parent = above[-1]
            parent.leads_on = True
            one.inside = parent if parent.step.kind == "agent" else parent.inside
        above.append(one)
        yield one


def _spanless(note: StepNote) -> RecordedStep:
    return RecordedStep(Step("tool", note.tool, note.agent, hop=note.hop), note, spanless=True)


def _is_outside(one: RecordedStep) -> bool:
    return one.step.violation == "no_request" or (one.step.kind == "tool" and not one.step.agent)
