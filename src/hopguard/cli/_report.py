"""`hopguard report`: its options, and reading its sources."""

from __future__ import annotations

import argparse
import json
import os
import re
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from textwrap import indent

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hopguard.cli._archive import Archive
from hopguard.cli._errors import CommandError
from hopguard.cli._formats import read_spans
from hopguard.cli._jaeger import Jaeger
from hopguard.cli._markdown import print_markdown
from hopguard.cli._summary import Summary, SummaryTally, is_healthy
from hopguard.cli._tables import print_report
from hopguard.telemetry._chains.chain import Chain, Span
from hopguard.telemetry._chains.drawing import console, counted

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a Jaeger URL; a Jaeger, Tempo or OTLP JSON file, which may be gzipped; "
        "or - for standard input",
    )
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print everything as JSON")
    form("--markdown", action="store_true", help="print a page with a graph, for a pull request")
    add("--guard", metavar="NAME", help="only this guard's requests")
    add("--chains", type=_count, default=5, metavar="N", help="chains to draw (default: 5)")
    add = parser.add_argument_group("for a Jaeger URL").add_argument
    add("--service", action="append", default=[], metavar="NAME", help="only this service")
    add("--since", type=_duration, default="24h", metavar="AGE", help="30m, 7d... (default: 24h)")
    add(
        "--limit",
        type=_positive,
        default=1000,
        metavar="N",
        help="most traces for each service and guard (default: 1000)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        with closing(Archive()) as archive:
            _report(args, archive)
        return 0
    except sqlite3.Error as error:
        cause = f"cannot use a temporary file ({error}). Set TMPDIR to a folder with more room."
    except MemoryError:
        cause = (
            "ran out of memory. Each JSON document and each trace has to fit in it: export one "
            "object to a line, as the Collector does, or allow more memory."
        )
    raise CommandError(cause)  # out here, where the traceback no longer holds the memory


def _report(args: argparse.Namespace, archive: Archive) -> None:
    notes: list[str] = []
    with _progress(len(args.sources) + 1) as update:
        for done, source in enumerate(args.sources):
            archive.add(_read(source, args, notes, partial(update, done)))
        update(len(args.sources), 0)
        tallies = _sum_up(archive, listed=args.json)
    guards = sorted(tallies)
    if not guards:
        raise CommandError(" ".join([_nothing_found(args, archive.spans), *notes]))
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


def _is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def _read(
    source: str, args: argparse.Namespace, notes: list[str], progress: Callable[[float], None]
) -> Iterator[Span]:
    if _is_url(source):
        jaeger = Jaeger(source)
        yield from jaeger.spans(
            services=args.service, since=args.since, limit=args.limit, progress=progress
        )
        notes += jaeger.notes
        return
    try:
        if source == "-":
            yield from read_spans(sys.stdin.buffer, "standard input", notes)
            return
        with open(source, "rb") as file:
            size = os.fstat(file.fileno()).st_size if file.seekable() else 0
            for number, span in enumerate(read_spans(file, source, notes)):
                if size and number % 1000 == 0:
                    progress(min(file.tell() / size, 1))
                yield span
    except OSError as error:
        hint = " A Jaeger URL starts with http://." if re.search(r":\d+", source) else ""
        raise CommandError(f"cannot read {source}: {error.strerror}.{hint}") from None


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int, float], None]]:
    """A bar on standard error if that is a terminal; it goes when the reading is done."""
    if not sys.stderr.isatty():
        yield lambda done, part: None
        return
    columns = TextColumn("Reading traces"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, part: bar.update(task, completed=done + part, total=total)


def _nothing_found(args: argparse.Namespace, spans: int) -> str:
    if any(map(_is_url, args.sources)):
        return "found no hopguard spans. Does the app export its traces, or is --since too short?"
    where = ", ".join(args.sources)
    if not spans:
        return f"found no spans in {where}."
    return f"found {counted(spans, 'span')} in {where}, but none from hopguard."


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


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _positive(text: str) -> int:
    if not 0 < _count(text) <= 1_000_000:
        raise argparse.ArgumentTypeError(f"{text} is not between 1 and 1000000")
    return int(text)


def _duration(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not an age such as 30m, 24h or 7d")
    seconds = float(match[1]) * _SECONDS[match[2]]
    if not 0 < seconds <= 3650 * _SECONDS["d"]:
        raise argparse.ArgumentTypeError(f"{text} is not between 1s and 3650d")
    return timedelta(seconds=seconds)
