"""A replay's result, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from hopguard.cli._replay.tally import Refusals, ReplayResult
from hopguard.telemetry._chains.drawing import console, counted, show, shown

_MOST_ROWS = 10  # for one rule
_MOST_IDS = 3  # for one row


def print_result(result: ReplayResult, notes: list[str]) -> None:
    parts = [*_refusals(result), *_unjudged(result), *_unmatched(result)]
    show(console(), _headline(result), *parts, *map(shown, notes), Text(), *_verdict(result))


def _headline(result: ReplayResult) -> Text:
    requests = counted(result.requests, "request")
    return shown(f"Guard {result.guard}: replayed {requests}, {result.healthy:,} healthy.", "bold")


def _refusals(result: ReplayResult) -> Iterator[RenderableType]:
    by_rule: dict[str, list[Refusals]] = {}
    for row in result.refusals:
        by_rule.setdefault(" ".join([row.rule, *row.constraints]), []).append(row)
    for rule, rows in by_rule.items():
        yield Text()
        yield shown(rule, "bold")
        for row in rows[:_MOST_ROWS]:
            yield from _row(row)
        if len(rows) > _MOST_ROWS:
            yield _under(Text(f"and {len(rows) - _MOST_ROWS:,} more, which --json lists"))


def _row(row: Refusals) -> Iterator[RenderableType]:
    where = " -> ".join(filter(None, [row.agent, row.target]))
    requests = counted(len(row.healthy) + len(row.other), "request")
    outcome = f"{row.outcome}, as in the recording" if row.already else row.outcome
    head = f"{outcome}{' at ' if where else ''}{where}: {requests}, {len(row.healthy):,} healthy"
    harms = row.healthy and not row.already and row.outcome != "observed"
    yield _under(shown(head, "red" if harms else ""))
    yield _under(shown(row.message, "dim"), 4)
    yield from _traces("healthy", row.healthy)
    yield from _traces("not healthy", row.other)


def _unjudged(result: ReplayResult) -> Iterator[RenderableType]:
    if result.unjudged:
        yield Text()
        yield Text("Could not judge", "bold yellow")
    for gap in result.unjudged:
        requests = counted(len(gap.trace_ids), "request")
        yield _under(Text.assemble(shown(gap.rule), f", in {requests}: {gap.reason}."))
        yield from _traces("trace", gap.trace_ids)


def _unmatched(result: ReplayResult) -> Iterator[RenderableType]:
    if result.unmatched:
        yield Text()
        yield Text("Matched nothing in these traces", "bold yellow")
    for one in result.unmatched:
        hint = f" Did you mean {one.closest!r}?" if one.closest else ""
        yield _under(shown(f"{one.rule}: no {one.kind} matches {one.name!r}.{hint}"))


def _verdict(result: ReplayResult) -> Iterator[Text]:
    healthy, other = result.healthy, result.requests - result.healthy
    if healthy:
        share = f"{result.healthy_affected:,} of {counted(healthy, 'healthy request')}"
        style = "bold red" if result.healthy_affected else "bold green"
        yield Text(f"This policy would refuse a step in {share}.", style)
    else:
        yield Text("No request was healthy, so this says nothing about healthy work.", "yellow")
    if other:
        share = f"{result.other_affected:,} of {counted(other, 'other request')}"
        yield Text(f"It would refuse a step in {share}.")
    if result.partly_judged:
        yield Text(f"{counted(result.partly_judged, 'request')} could not be judged in full.")


def _traces(label: str, trace_ids: list[str]) -> Iterator[Text]:
    for trace_id in trace_ids[:_MOST_IDS]:
        line = shown(f"    {label} {trace_id}")
        line.no_wrap = True
        yield line
    if len(trace_ids) > _MOST_IDS:
        yield Text(f"    and {len(trace_ids) - _MOST_IDS:,} more, which --json lists")


def _under(text: Text, indent: int = 2) -> Padding:
    return Padding(text, (0, 0, 0, indent))
