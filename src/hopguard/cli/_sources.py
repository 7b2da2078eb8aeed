"""The traces that a command is given: the options that name them, and reading them."""

from __future__ import annotations

import argparse
import os
import re
import sqlite3
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hopguard.cli._archive import Archive
from hopguard.cli._errors import CommandError
from hopguard.cli._formats import read_spans
from hopguard.cli._jaeger import Jaeger
from hopguard.telemetry._chains.chain import Span
from hopguard.telemetry._chains.drawing import console, counted

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a Jaeger URL; a Jaeger, Tempo or OTLP JSON file, which may be gzipped; "
        "or - for standard input",
    )
    parser.add_argument("--guard", metavar="NAME", help="only this guard's requests")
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


def with_archive(work: Callable[[Archive], int]) -> int:
    """Returns what `work` returns, and explains it if room runs out."""
    try:
        with closing(Archive()) as archive:
            return work(archive)
    except sqlite3.Error as error:
        cause = f"cannot use a temporary file ({error}). Set TMPDIR to a folder with more room."
    except MemoryError:
        cause = (
            "ran out of memory. Each JSON document and each trace has to fit in it: export one "
            "object to a line, as the Collector does, or allow more memory."
        )
    # Raised outside `except`, so that the traceback no longer holds the memory.
    raise CommandError(cause)


def read_sources(args: argparse.Namespace, archive: Archive) -> list[str]:
    """Fills the archive, and returns any notes for the user."""
    notes: list[str] = []
    with progress_bar("Reading traces", len(args.sources)) as update:
        for done, source in enumerate(args.sources):
            archive.add(_read(source, args, notes, partial(update, done)))
    return notes


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int, float], None]]:
    """A bar on standard error if that is a terminal; it goes when the work is done."""
    if not sys.stderr.isatty():
        yield lambda done, part: None
        return
    columns = TextColumn(title), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, part: bar.update(task, completed=done + part, total=total)


def nothing_found(args: argparse.Namespace, spans: int) -> str:
    if any(map(_is_url, args.sources)):
        return "found no hopguard spans. Does the app export its traces, or is --since too short?"
    where = ", ".join(args.sources)
    if not spans:
        return f"found no spans in {where}."
    return f"found {counted(spans, 'span')} in {where}, but none from hopguard."


def pick_guard(found: Collection[str], wanted: str | None, usual: str | None = None) -> str:
    """Returns the one guard that a command is about: the `wanted`, the only, or the `usual` one."""
    listed = ", ".join(sorted(found))
    if wanted is not None and wanted not in found:
        raise CommandError(f"no guard is called {wanted!r}. Found: {listed}.")
    picked = next(iter(found)) if len(found) == 1 else usual if wanted is None else wanted
    if picked is None or picked not in found:
        raise CommandError(
            f"these traces are from several guards. Pick one with --guard: {listed}."
        )
    return picked


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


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


def _positive(text: str) -> int:
    if not 0 < whole_number(text) <= 1_000_000:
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
