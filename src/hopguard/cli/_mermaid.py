"""Mermaid flowcharts: labels that stay text, and the graph of what a guard's requests did."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from hopguard.cli._summary import Summary
from hopguard.telemetry._chains.drawing import printable

# Mermaid's defaults for maxEdges and maxTextSize. Past either, it shows an error and no graph.
MERMAID_EDGES = 500
MERMAID_CHARACTERS = 50_000
MOST_ARROWS = 100  # more can't be read, and take a browser long to lay out
LONGEST_LABEL = 60

# Mermaid reads a label as Markdown, so only a separator between two words is safe as it is.
# It also takes any line with "direction LR" in it for a statement, and links "www.".
_UNSAFE = re.compile(r"(?<=direction) |(?<=www)\.|[^\w .-]|(?<![^\W_])[ _.-]|[ _.-](?![^\W_])")


class Arrow(NamedTuple):
    sender: str | None  # None for the start of a request
    receiver: str
    text: str
    line: str = "-->"
    colour: str = ""


def label(name: str) -> str:
    """Escapes a name for a quoted label. Never use a name as an ID: "end" is a keyword."""
    return _UNSAFE.sub(lambda found: f"#{ord(found[0])};", name or " ")


def fits(chart: str, edges: int) -> bool:
    """Whether Mermaid draws this with its default settings. It counts UTF-16 code units."""
    return edges <= MERMAID_EDGES and len(chart.encode("utf-16")) // 2 <= MERMAID_CHARACTERS


def graph(summary: Summary) -> tuple[str, int]:
    """Returns the flowchart, which is empty if no agent ran, and how many arrows it leaves out."""
    arrows = _arrows(summary)
    for count in range(min(len(arrows), MOST_ARROWS), 0, -1):
        chart = "\n".join(_lines(arrows[:count]))
        if fits(chart, count):
            return chart, len(arrows) - count
    return "", len(arrows)


def _arrows(summary: Summary) -> list[Arrow]:
    """Interleaves starts, handoffs and refusals, so a shortened graph has the busiest of each."""
    starts = (Arrow(None, agent, f"{count:,}") for agent, count in summary.first_agents.items())
    taken = (Arrow(edge.sender, edge.receiver, f"{edge.count:,}") for edge in summary.edges)
    refused = (
        Arrow(
            edge.sender,
            edge.receiver or "the next agent",
            f"{edge.count:,} {'would be refused' if edge.observed else 'refused'}: "
            + _short_label(edge.rule),
            *(("-.->", "orange") if edge.observed else ("-.-x", "red")),
        )
        for edge in summary.refused_edges
    )
    return [arrow for arrow in chain.from_iterable(zip_longest(starts, taken, refused)) if arrow]


def _lines(arrows: list[Arrow]) -> Iterator[str]:
    ends = dict.fromkeys(name for arrow in arrows for name in (arrow.sender, arrow.receiver))
    agents = [name for name in ends if name is not None]
    ids = {None: "start"} | {name: f"a{number}" for number, name in enumerate(agents)}
    yield "flowchart LR"
    if None in ends:
        yield '    start(["requests"])'
    for name in agents:
        yield f'    {ids[name]}["{_short_label(name)}"]'
    for arrow in arrows:
        yield f'    {ids[arrow.sender]} {arrow.line}|"{arrow.text}"| {ids[arrow.receiver]}'
    for number, arrow in enumerate(arrows):
        if arrow.colour:
            yield f"    linkStyle {number} stroke:{arrow.colour},stroke-width:2px"


def _short_label(name: str) -> str:
    return label(printable(name[:LONGEST_LABEL]) + ("..." if len(name) > LONGEST_LABEL else ""))
