"""How `hopguard report` looks in a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from hopguard.cli._additions import Additions
from hopguard.cli._archive import Archive
from hopguard.cli._costs import RequestCost
from hopguard.cli._observed import WouldStop
from hopguard.cli._summary import Summary
from hopguard.cli._tool_use import ToolUse
from hopguard.cli._unjoined import Unjoined
from hopguard.core.corrections import ANSWERABLE
from hopguard.telemetry._chains.drawing import LONGEST_TEXT, counted, draw, printable, show, shown

MOST_ROWS = 15
BAR_WIDTH = 40
STEPS_AT_EACH_END = 12
_CORRECTABLE = (*ANSWERABLE, "unknown_receiver", "route_refused", "invalid_input")
_JOIN = "  with guard.request(user_text):"


def print_report(
    out: Console, summaries: list[Summary], archive: Archive, notes: list[str], most_chains: int
) -> None:
    for number, summary in enumerate(summaries):
        if number:
            out.print()
        out.print(shown(f"Guard {summary.guard}: {totals(summary)}", "bold"))
        chains = drawings(archive, summary.guard, most_chains)
        for title, section in {"Chains": chains, **sections(summary)}.items():
            if parts := list(section):
                out.print()
                out.print(title, style="bold underline")
                show(out, *parts)
    for note in notes:
        out.print(shown(note, "yellow"))


def sections(summary: Summary) -> dict[str, Iterator[RenderableType]]:
    """Each heading, and its tables and sentences.

    The Markdown page is made from these too. So put a name from a trace only in a table's cell,
    as `shown(name)`, or on a line that is marked `no_wrap`: there it becomes code.
    """
    return {
        "Busiest edges": _edges(summary),
        "Violations": _violations(summary),
        "Hops per request, as max_hops counts them": _spread(summary),
        "Limit": _advice(summary),
        "Many one-agent requests in one trace": _unjoined(summary.unjoined),
        "Runs that became separate requests": _separate(summary.separate),
        "Tools that each agent called": _tools(summary.tools),
        "What one request used: median (max)": _costs(summary),
        "Costliest requests": _costliest(summary.costliest),
        "What enforcing would stop": _stops(summary.would_stop),
        "What enforcing would add to prompts": _additions(summary.would_add or []),
        "What these traces can't tell": _unknowns(summary),
    }


def totals(summary: Summary) -> str:
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in summary.outcomes.items())
    outcomes = outcomes.replace("last_answer", "stopped with a last answer")
    total = counted(sum(summary.outcomes.values()), "chain")
    return f"{total} ({outcomes})"


def drawings(archive: Archive, guard: str, most: int) -> Iterator[RenderableType]:
    """Draws each shape once: those with a violation first, then the commonest."""
    shapes = archive.count_shapes(guard)
    for number, (alike, latest) in enumerate(islice(archive.shapes(guard), min(most, shapes))):
        if number:
            yield Text()
        yield shown(f"{alike:,} like this; latest trace {latest.trace_id}", "dim")
        yield draw(latest, ends=STEPS_AT_EACH_END)
    if 0 < most < shapes:
        yield Text(f"... and {shapes - most:,} more: raise --chains.", "dim")


def _table(**columns: bool) -> Table:
    """Each keyword is a heading, and says whether its column holds numbers."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading, numeric in columns.items():
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    return table


def _rest(rows: int) -> Iterator[Text]:
    if rows > MOST_ROWS:
        yield Text(f"... and {rows - MOST_ROWS:,} more: see --json.", "dim")


def _edges(summary: Summary) -> Iterator[RenderableType]:
    if summary.edges:
        table = _table(count=True, sender=False, receiver=False)
        for edge in summary.edges[:MOST_ROWS]:
            table.add_row(f"{edge.count:,}", shown(edge.sender), shown(edge.receiver))
        yield table
        yield from _rest(len(summary.edges))


def _violations(summary: Summary) -> Iterator[RenderableType]:
    if not summary.violations:
        yield Text("None.")
        return
    table = _table(count=True, rule=False, outcome=False, where=False)
    for found in summary.violations[:MOST_ROWS]:
        ids = f" ({', '.join(found.constraints)})" if found.constraints else ""
        where = " -> ".join(filter(None, [found.agent, found.target]))
        table.add_row(
            f"{found.count:,}", shown(found.rule + ids), shown(found.outcome), shown(where)
        )
    yield table
    yield from _rest(len(summary.violations))


def _spread(summary: Summary) -> Iterator[RenderableType]:
    if not summary.spread:
        return
    table = _table(hops=True, healthy=True, other=True)
    table.add_column("")
    scale = BAR_WIDTH / max(row.healthy + row.other for row in summary.spread)
    for row in summary.spread:
        bar = Text.assemble(
            ("#" * _length(row.healthy, scale), "green"), ("x" * _length(row.other, scale), "red")
        )
        table.add_row(str(row.depth), f"{row.healthy:,}", f"{row.other:,}", bar)
    yield table


def _length(count: int, scale: float) -> int:
    return max(round(count * scale), min(count, 1))


def _advice(summary: Summary) -> Iterator[Text]:
    advice = summary.advice
    if not summary.healthy:
        yield Text("No healthy request was read, so there is no max_hops to suggest.")
    elif advice.max_hops is None:
        yield Text("No healthy request made a hop, so there is no max_hops to suggest.")
        if not (
            summary.edges or summary.refused_edges or summary.unjoined.traces or summary.separate
        ):
            yield Text("If your code runs several agents for one message, run them all inside:")
            yield Text(_JOIN, no_wrap=True)
    else:
        yield Text.assemble(
            (f"max_hops={advice.max_hops}", "bold green"),
            f" would have stopped no healthy request, of {summary.healthy:,} read.",
        )
        if advice.max_total_hops != advice.max_hops:
            yield Text(f"With all its branches, the largest took {advice.max_total_hops} hops.")
    if advice.max_hops_without_repeats not in (None, advice.max_hops):
        yield Text(
            "The longest repeat an edge. If that is ping-pong and not teamwork, "
            f"max_hops={advice.max_hops_without_repeats} is enough."
        )
    if advice.finished_loops:
        yield Text(
            f"Left out: {counted(advice.finished_loops, 'request')} that passed the limit with "
            "possible ping-pong, then finished. If that was teamwork, allow more."
        )
    if advice.cut_short:
        yield Text(
            f"Left out: {counted(advice.cut_short, 'request')} that the limit stopped with no sign "
            'of ping-pong. Use mode="observe" to learn how far such requests go.'
        )


def _by_agent(counts: dict[str, int], heading: str) -> Iterator[RenderableType]:
    table = _table(count=True, **{heading: False})
    for agent, count in list(counts.items())[:MOST_ROWS]:
        table.add_row(f"{count:,}", shown(agent))
    yield table
    yield from _rest(len(counts))


def _unjoined(found: Unjoined) -> Iterator[RenderableType]:
    if not found.traces:
        return
    yield from _by_agent(found.agents, "agent")
    yield Text(
        f"In {counted(found.traces, 'trace')}, up to {found.most_in_one_trace:,} requests each ran "
        "a single agent. If your code passes one user's work from agent to agent, the guard sees "
        "none of those hops, and no limit can stop a loop among them. To join them, put this "
        "around that code, and observe again before you choose max_hops:"
    )
    yield Text(_JOIN, no_wrap=True)


def _separate(firsts: dict[str, int]) -> Iterator[RenderableType]:
    if not firsts:
        return
    yield from _by_agent(firsts, "first agent")
    yield Text(
        "These runs began inside a request, but in another task or thread and with other text. "
        "So each got its own hop counts, and none got the user's words. If they work for the same "
        "user, put @guard.agent on the function that starts them, to make them one chain."
    )


def _tools(uses: list[ToolUse]) -> Iterator[RenderableType]:
    if not uses:
        return
    numbers = "calls", "requests", "most in one", "blocked", "failed"
    table = _table(agent=False, tool=False, **dict.fromkeys(numbers, True))
    for use in sorted(uses[:MOST_ROWS], key=lambda use: use.agent):
        figures = use.calls, use.requests, use.most_in_one_request, use.blocked, use.failed
        agent = shown(use.agent) if use.agent else "(no agent)"
        table.add_row(agent, shown(use.tool), *(f"{figure:,}" for figure in figures))
    yield table
    yield from _rest(len(uses))


def _costliest(requests: list[RequestCost]) -> Iterator[Table]:
    if not requests:
        return
    numbers = "model calls", "tool calls", "tokens"
    table = _table(trace=False, **{"limit hit": False}, **dict.fromkeys(numbers, True))
    for one in requests:
        figures = (f"{amount:,}" for amount in one.spent)
        table.add_row(shown(one.trace_id), one.limit or "none", *figures)
    yield table


def _costs(summary: Summary) -> Iterator[RenderableType]:
    if not any(any(cost.max.values()) for cost in summary.costs):
        return
    numbers = "requests", "model calls", "tool calls", "tokens"
    table = _table(**{"limit hit": False}, **dict.fromkeys(numbers, True))
    for cost in summary.costs:
        figures = (f"{median:,} ({cost.max[name]:,})" for name, median in cost.median.items())
        table.add_row(cost.limit or "none", f"{cost.requests:,}", *figures)
    yield table
    if not any(cost.max["model_calls"] for cost in summary.costs):
        yield Text("No model call was counted. Under decorators, call guard.count_model_call.")
    if older := summary.requests - sum(cost.requests for cost in summary.costs):
        yield Text(f"No figures for {counted(older, 'request')} from an older hopguard.")


def _stops(found: WouldStop) -> Iterator[RenderableType]:
    if not found.observed:
        return
    yield Text(
        f"It would stop {found.requests:,} of {counted(found.observed, 'observed request')}, "
        f"and block {counted(found.blocked_calls, 'tool call')}."
    )
    if found.rules:
        table = _table(rule=False, requests=True, **{"went on to finish": True})
        for one in found.rules:
            table.add_row(shown(one.rule), f"{one.requests:,}", f"{one.finished:,}")
        yield table
    if any(one.finished for one in found.rules):
        yield Text("Read the traces of those that finished: they may be healthy.")
    if any(one.rule in _CORRECTABLE for one in found.rules):
        yield Text("Observe mode corrects nothing. With corrections=2, fewer may be stopped.")


def _additions(agents: list[Additions]) -> Iterator[RenderableType]:
    if measured := [one for one in agents if one.runs]:
        yield _additions_table(measured[:MOST_ROWS])
        yield from _rest(len(measured))
        yield from _receivers([one.agent for one in measured if one.with_words])
    if unmeasured := sum(one.unmeasured for one in agents):
        yield Text(
            f"No figures for {counted(unmeasured, 'agent run')}, which an older hopguard observed. "
            "Upgrade it and observe again before you enforce."
        )
    if lacking := [one.agent for one in agents if one.unmeasured_missing]:
        yield Text("In those runs, these agents lacked the user's words, and so may get them:")
        for agent in lacking[:MOST_ROWS]:
            yield Text.assemble("  ", shown(agent, "yellow"), no_wrap=True)
        yield from _rest(len(lacking))


def _unknowns(summary: Summary) -> Iterator[Text]:
    if summary.handoffs_only:
        yield Text(
            f'Under spans="handoffs" ({counted(summary.handoffs_only, "request")}), an agent or a '
            "tool has a span only if it broke a rule. The others are not drawn, and an error that "
            "your app caught inside the request is not seen. The tools that each agent called in "
            "these requests are not listed."
        )
    if summary.would_add_unknown:
        yield Text(
            f"For {counted(summary.would_add_unknown, 'observed request')}, it is not known what "
            "enforcing would add to prompts, or which agents would get the user's words. Observe "
            'with spans="all" before you enforce.',
            "bold yellow",
        )


def _additions_table(agents: list[Additions]) -> Table:
    numbers = "runs", "added to", "with user's words", "median chars", "max chars"
    table = _table(agent=False, **dict.fromkeys(numbers, True))
    for one in agents:
        words = f"{one.with_words:,}" + (f" ({one.withheld:,} withheld)" if one.withheld else "")
        table.add_row(
            shown(one.agent),
            f"{one.runs:,}",
            f"{one.added:,}",
            words,
            f"{one.median_characters:,}",
            f"{one.max_characters:,}",
            style="bold yellow" if one.with_words else None,
        )
    return table


def _receivers(agents: list[str]) -> Iterator[Text]:
    if not agents:
        yield Text("In these runs, enforcing would add the user's words to no agent's prompt.")
        return
    yield Text()
    yield Text(
        f"{counted(len(agents), 'agent')} would start to receive the user's words.", "bold yellow"
    )
    yield Text("If an agent should not get them, add its line to your app:")
    for agent in agents[:MOST_ROWS]:
        yield Text(f'  guard.declare({_literal(agent)}, verbatim="withhold")', no_wrap=True)
    yield from _rest(len(agents))
    yield Text("If you use a policy file, the draft from --policy has a line for each of them.")


def _literal(agent: str) -> str:
    """A Python string that names this agent in `guard.declare`, which would read it as a glob."""
    rest = "*" if len(agent) > LONGEST_TEXT else ""
    if rest or "*" in agent or "?" in agent:  # a name such as "Analyst [EU]" works as it is
        agent = re.sub(r"[*?[]", r"[\g<0>]", agent[:LONGEST_TEXT]) + rest
    escaped = agent.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{printable(escaped)}"'
