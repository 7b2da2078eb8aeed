"""`hopguard report`: its options, and reading its sources."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hopguard.cli._errors import CommandError
from hopguard.cli._formats import read_spans
from hopguard.cli._jaeger import Jaeger
from hopguard.cli._summary import by_guard, is_healthy, summarise
from hopguard.cli._tables import print_report
from hopguard.telemetry._chains.chain import Chain, Span
from hopguard.telemetry._chains.drawing import console, counted
from hopguard.telemetry._chains.forest import assemble

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a Jaeger URL, a Jaeger or OTLP JSON file, or - for standard input",
    )
    add("--json", action="store_true", help="print everything as JSON")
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
    notes: list[str] = []
    spans: list[Span] = []
    with _progress(len(args.sources)) as update:
        for done, source in enumerate(args.sources):
            spans += _read(source, args, notes, partial(update, done))
        guards = by_guard(assemble(spans))
    if not guards:
        raise CommandError(_nothing_found(args, len(spans)))
    if args.guard is not None:
        if args.guard not in guards:
            raise CommandError(f"no guard is called {args.guard!r}. Found: {', '.join(guards)}.")
        guards = {args.guard: guards[args.guard]}

    if args.json:
        summaries = [
            {**asdict(summarise(guard, chains)), "chains": [_as_data(chain) for chain in chains]}
            for guard, chains in guards.items()
        ]
        json.dump({"guards": summaries, "notes": notes}, sys.stdout, indent=2)
        print()
    else:
        print_report(console(), guards, notes, args.chains)
    return 0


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
    elif source == "-":
        yield from read_spans(sys.stdin.buffer.read(), "standard input", progress)
    else:
        try:
            data = Path(source).read_bytes()
        except OSError as error:
            hint = " A Jaeger URL starts with http://." if re.search(r":\d+", source) else ""
            raise CommandError(f"cannot read {source}: {error.strerror}.{hint}") from None
        yield from read_spans(data, source, progress)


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
