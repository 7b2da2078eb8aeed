"""What a policy has to allow, for one recorded request to run as it did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from hopguard.cli._replay.recording import RecordedStep, Recording
from hopguard.telemetry._chains.chain import TOOL_RULES

POLLS = 3  # a tool that gets the identical call this often in one request is taken to poll

Figure = Literal[
    "max_hops",
    "max_total_hops",
    "max_repeats",
    "max_tool_repeats",
    "corrections",
    "tool_calls",
    "model_calls",
    "tokens",
    "seconds",
]
ListKey = Literal["tools", "hands_to"]


@dataclass
class Needs:
    figures: dict[Figure, int] = field(default_factory=dict)  # only those that its spans show
    lists: dict[tuple[str, ListKey], set[str]] = field(default_factory=dict)  # by agent
    repeated: set[str] = field(default_factory=set)
    streamed: set[str] = field(default_factory=set)  # agents whose streams may hide tool calls

    def allow(self, agent: str, key: ListKey, *names: str) -> None:
        self.lists.setdefault((agent, key), set()).update(names)


def needs_of(recording: Recording) -> Needs:
    needs = Needs()
    for one in recording.steps:
        _add_step(needs, one, recording.handoffs_only)
        if recording.hides_calls(one):
            needs.streamed.add(one.step.name)
    _add_figures(needs, recording)
    if recording.ending is not None:
        _add_repeats(needs, recording)
    return needs


def _add_step(needs: Needs, one: RecordedStep, handoffs_only: bool) -> None:
    step, note = one.step, one.note
    if step.kind == "handoff":
        needs.allow(step.agent, "hands_to")
        if one.took_place:
            needs.allow(step.name, "hands_to")
            if not step.fixed:  # a route doesn't bind a step that the app's author laid down
                needs.allow(step.agent, "hands_to", step.name)
    elif handoffs_only:
        return
    elif step.kind == "agent":
        hosted = (note and note.hosted) or {}
        needs.allow(step.name, "hands_to")
        needs.allow(step.name, "tools", *(name for name, tool in hosted.items() if tool.acts))
    elif not one.spanless and step.violation not in TOOL_RULES:
        agent = note.picker.agent if note and note.picker else step.agent
        if agent:
            needs.allow(agent, "tools", step.name)


def _add_figures(needs: Needs, recording: Recording) -> None:
    request, figures = recording.chain.request, needs.figures
    assert request is not None
    figures["max_hops"], figures["max_total_hops"] = request.depth, request.hops
    figures["corrections"] = sum(s.outcome == "corrected" for s in recording.chain.violations)
    figures["seconds"] = max(-int(-recording.seconds // 1), 0)
    if request.spent is None:
        return
    # Where runs share a budget, each run's notes include the others' spending.
    _, tool_calls, model_calls, tokens = recording.ending.used if recording.ending else [0] * 4
    figures["tool_calls"] = max(request.spent.tool_calls, tool_calls)
    figures["model_calls"] = max(request.spent.model_calls, model_calls)
    figures["tokens"] = request.spent.tokens
    if request.separate:
        figures["tokens"] = max(request.spent.tokens, tokens)
    if figures["tokens"]:  # enforcing makes prompts longer, by at most a token for each character
        figures["tokens"] += sum(one.step.would_add or 0 for one in recording.steps)


def _add_repeats(needs: Needs, recording: Recording) -> None:
    """Adds the repeats that the request needs.

    Identical calls count even with others between them, so the figure is enough for any
    `repeatable`.
    """
    notes = [(one.step, one.note) for one in recording.steps if one.note]
    calls = Counter(
        (note.picker.agent if note.picker else step.agent, step.name, note.call)
        for step, note in notes
        if note.call
    )
    if recording.counted:
        needs.repeated = {tool for (_, tool, _), times in calls.items() if times >= POLLS}
        others = (times for (_, tool, _), times in calls.items() if tool not in needs.repeated)
        needs.figures["max_tool_repeats"] = max(others, default=0)
    said = (note.times or 1 for step, note in notes if step.kind == "handoff")
    needs.figures["max_repeats"] = max(said, default=0)
