"""`hopguard demo`: plays each scene and draws the spans that it emitted."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from hopguard import Guard, Violation
from hopguard.cli._scenes import SCENES, Scene
from hopguard.telemetry._chains.capture import Capture
from hopguard.telemetry._chains.drawing import console, draw, show

MAX_HOPS = 2

_INTRO = f"""\
Scripted agents, run through a real Guard(max_hops={MAX_HOPS}). Each chain is drawn from
the OpenTelemetry spans that its run emitted."""

_NEXT = """\
To guard your own agents:

    guard = hopguard.Guard(max_hops=3)
    app = hopguard.instrument(app, guard)    # or @guard.agent on your functions

To draw their chains, add hopguard.telemetry.ChainExporter to your tracing."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo takes no options."""


def run(args: argparse.Namespace) -> int:
    out = console()
    out.width = min(out.width, 100)
    out.print(_INTRO)
    with _no_log():
        for number, scene in enumerate(SCENES, 1):
            out.print()
            out.print(f"{number}. {scene.title}", style="bold underline")
            _play(scene, out)
    out.print()
    out.print(_NEXT)
    return 0


def _play(scene: Scene, out: Console) -> None:
    capture = Capture()
    guard = Guard(
        name="support", max_hops=MAX_HOPS, tracer_provider=capture.provider, **scene.options
    )
    scene.cast(guard)
    try:
        ending = "answer", Text(f'"{guard.run("triage", scene.request)}"')
    except Violation as error:
        ending = "raised", Text.assemble((f"{type(error).__name__}: ", "red"), str(error))

    rows = Table.grid()
    rows.add_column(style="dim", no_wrap=True)
    rows.add_column(overflow="fold")

    def add(label: str, content: RenderableType) -> None:
        rows.add_row(f"{label:>8}  ", content)

    add("user", f'"{scene.request}"')
    add("script", scene.story)
    for chain in capture.chains():
        add("chain", draw(chain))
    add(*ending)
    show(out, rows)


@contextmanager
def _no_log() -> Iterator[None]:
    """Silences the log, which would repeat each violation that the demo prints."""
    logger = logging.getLogger("hopguard")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
