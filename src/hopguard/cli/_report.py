"""`hopguard report`: its options, and its JSON."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from functools import partial
from textwrap import indent

from hopguard.cli._archive import Archive
from hopguard.cli._draft.command import print_draft
from hopguard.cli._errors import CommandError
from hopguard.cli._markdown import print_markdown
from hopguard.cli._sources import (
    add_sources,
    nothing_found,
    progress_bar,
    read_sources,
    whole_number,
    with_archive,
)
from hopguard.cli._summary import Summary, SummaryTally, is_healthy
from hopguard.cli._tables import print_report
from hopguard.telemetry._chains.chain import Chain
from hopguard.telemetry._chains.drawing import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_sources(parser)
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print everything as JSON")
    form("--markdown", action="store_true", help="print a page with a graph, for a pull request")
    form("--policy", action="store_true", help="print a policy drafted from healthy requests")
    add("--chains", type=whole_number, default=5, metavar="N", help="chains to draw (default: 5)")


def run(args: argparse.Namespace) -> int:
    return print_draft(args) if args.policy else with_archive(partial(_report, args))


def _report(args: argparse.Namespace, archive: Archive) -> int:
    notes = read_sources(args, archive)
    with progress_bar("Summing up", 1):
        tallies = _sum_up(archive, listed=args.json)
    guards = sorted(tallies)
    if not guards:
        raise CommandError(" ".join([nothing_found(args, archive.spans), *notes]))
    if args.guard is not None:
        if args.guard not in guards:
            raise CommandError(f"no guard is called {args.guard!r}. Found: {', '.join(guards)}.")
        guards = [args.guard]
    summaries = [tallies[guard].result() for guard in guards]
    if args.json:
        sys.stdout.writelines(_as_json(summaries, archive, notes))
    elif args.markdown:
        print_markdown(summaries, archive, notes, args.chains)
    else:
        print_report(console(), summaries, archive, notes, args.chains)
    return 0


def _sum_up(archive: Archive, listed: bool) -> dict[str, SummaryTally]:
    tallies: dict[str, SummaryTally] = {}
    for chains in archive.traces():
        for number, chain in enumerate(chains):
            if chain.guard not in tallies:
                tallies[chain.guard] = SummaryTally(chain.guard)
            tallies[chain.guard].add(chain)
            archive.remember(chain, number, json.dumps(_as_data(chain)) if listed else "")
    return tallies


def _as_json(summaries: list[Summary], archive: Archive, notes: list[str]) -> Iterator[str]:
    """In pieces, since there may be millions of chains. Each of those takes one line."""
    yield '{\n  "guards": ['
    for number, summary in enumerate(summaries):
        figures = json.dumps(summary.figures(), indent=2).removesuffix("\n}")
        yield ("," if number else "") + indent(f'\n{figures},\n  "chains": [', "    ")
        for count, listing in enumerate(archive.listings(summary.guard)):
            yield f"{',' if count else ''}\n        {listing}"
        yield "\n      ]\n    }"
    yield f'\n  ],\n  "notes": {json.dumps(notes)}\n}}\n'


def _as_data(chain: Chain) -> dict[str, object]:
    return {
        "trace_id": chain.trace_id,
        "start_unix_nano": chain.start,
        "path": chain.path,
        "outcome": chain.outcome,
        "healthy": is_healthy(chain),
        "hops": chain.request.hops if chain.request else None,
        "depth": chain.request.depth if chain.request else None,
        "violations": [step.violation for step in chain.violations],
        "used": chain.request.spent._asdict() if chain.request and chain.request.spent else None,
    }
