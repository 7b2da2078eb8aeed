"""`hopguard report --markdown`: the terminal's report as a page, under a graph of the agents.

Text from a trace goes only into code spans and code blocks. Backslashes would not be enough:
GitHub still turns an escaped "@name" into a mention, and an escaped address into a link.
"""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from hopguard.cli._archive import Archive
from hopguard.cli._mermaid import graph
from hopguard.cli._summary import Summary
from hopguard.cli._tables import drawings, sections, totals
from hopguard.telemetry._chains.drawing import counted, plain_text, shown

# In one of our own sentences, a word such as @guard.agent, max_hops=2 or --json.
_CODE_WORD = re.compile(r"(?:--|\S*[@_=])\S*[^\s.,:]")


def print_markdown(
    summaries: list[Summary], archive: Archive, notes: list[str], most_chains: int
) -> None:
    blocks = [block for summary in summaries for block in _page(summary, archive, most_chains)]
    if notes:
        blocks += ["## Notes", _fenced("\n".join(shown(note).plain for note in notes))]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the page may be read under another locale
    print(*blocks, sep="\n\n")


def _page(summary: Summary, archive: Archive, most_chains: int) -> Iterator[str]:
    yield f"## Guard {_code(shown(summary.guard).plain)}"
    yield f"{totals(summary)}."
    chart, left_out = graph(summary)
    if chart:
        yield _fenced(chart, "mermaid")
    if left_out:
        yield f"The graph leaves out {counted(left_out, 'less used arrow')}: see `--json`."
    for title, section in sections(summary).items():
        if blocks := list(_blocks(section)):
            yield f"### {_sentence(title)}"
            yield from blocks
    if chains := list(drawings(archive, summary.guard, most_chains)):
        yield "### Chains"
        yield _fenced(plain_text(*chains))


def _blocks(section: Iterable[RenderableType]) -> Iterator[str]:
    for as_code, parts in groupby(section, lambda part: isinstance(part, Text) and part.no_wrap):
        if as_code:
            yield _fenced("\n".join(str(line).removeprefix("  ") for line in parts))
            continue
        for part in parts:
            if isinstance(part, Table):
                yield "\n".join(_table(part))
            elif part:
                yield _sentence(str(part))


def _table(table: Table) -> Iterator[str]:
    columns = table.columns
    rows: list[Iterable[str]] = [
        (str(column.header) for column in columns),
        ("--:" if column.justify == "right" else "---" for column in columns),
        *(map(_cell, row) for row in zip(*(column.cells for column in columns), strict=True)),
    ]
    return (f"| {' | '.join(row)} |" for row in rows)


def _cell(cell: RenderableType) -> str:
    """Formats a cell. A `str` is our own figure, but a `Text` may come from a trace."""
    if isinstance(cell, str):
        return cell
    # Renderers disagree on whether a bar after two backslashes ends the cell, so spell it out.
    return _code(str(cell).replace("\\|", "\\\\x7c")).replace("|", "\\|")


def _sentence(text: str) -> str:
    return _CODE_WORD.sub(lambda word: _code(word[0]), text)


def _code(text: str) -> str:
    if not text:
        return ""
    ticks = _more_ticks(text, at_least=1)
    pad = " " if text.strip(" `") != text else ""  # a renderer takes one space off each end
    return f"{ticks}{pad}{text}{pad}{ticks}"


def _fenced(text: str, language: str = "text") -> str:
    ticks = _more_ticks(text, at_least=3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _more_ticks(text: str, at_least: int) -> str:
    """A run of backticks that is longer than any in the text, so that the text can't end it."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
