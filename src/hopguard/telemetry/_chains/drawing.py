"""Draws a chain. Import this only where something is printed: it loads rich."""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import groupby
from typing import IO

from rich.console import Console, Group, RenderableType
from rich.text import Text
from rich.tree import Tree

from hopguard.telemetry._chains.chain import GUARD_ERRORS, Chain, Step

LONGEST_TEXT = 400
DEEPEST_LEVEL = 8  # below this, steps are not indented further, so that they fit a terminal

_OUTCOME_STYLES = {"finished": "green", "stopped": "bold red", "failed": "red"}
_VERDICTS = {"corrected": ("CORRECTED", "bold yellow"), "observed": ("OBSERVED", "yellow")}
_APPROVALS = {
    "approved": "approved",
    "refused": "approval refused",
    "timeout": "approval timed out",
    "error": "the approver failed",
    "no_approver": "no approver",
}


def console(file: IO[str] | None = None, *, stderr: bool = False) -> Console:
    """A console on which a string is never read as markup or an emoji code."""
    return Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False)


def show(out: Console, *parts: RenderableType) -> None:
    """Prints without the spaces with which rich pads a table's lines.

    Text that is marked `no_wrap` stays on one line, so that it can be copied.
    """
    for part in parts:
        if isinstance(part, Text) and part.no_wrap:
            out.print(part, soft_wrap=True)
            continue
        for segments in out.render_lines(part, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            out.print(line, soft_wrap=True)


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey: escapes, line breaks, changes of direction."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shown(text: str, style: str = "") -> Text:
    """Text from a span, made safe and short enough to print."""
    cut = "..." if len(text) > LONGEST_TEXT else ""
    return Text(printable(text[:LONGEST_TEXT]) + cut, style=style)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def draw(chain: Chain, *, ends: int | None = None) -> Tree:
    """With `ends`, draws only that many steps at each end, and those that broke a rule."""
    parents = [Tree(_headline(chain), guide_style="dim")]
    for row, run in groupby(_rows(chain, ends)):
        times = sum(1 for _ in run)
        if row is None:
            parents[0].add(Text(f"... {counted(times, 'more step')}", "dim"))
            del parents[1:]
            continue
        level, step = row
        label = _words(_describe(step))
        if level == 0 and step.kind != "agent" and step.agent:  # its agent has no span
            label = Text.assemble(shown(step.agent, "bold cyan"), " ", label)
        if times > 1:
            label.append(f"  x{times}", "dim")
        level = min(level, DEEPEST_LEVEL)
        del parents[level + 1 :]
        parents += parents[-1:] * (level + 1 - len(parents))  # its own parent was left out
        parents.append(parents[-1].add(label))
    if cost := _cost(chain):
        parents[0].add(Text(f"used {cost}", "dim"))
    return parents[0]


def draw_text(chain: Chain) -> str:
    """The drawing with no colour, for an assertion's message."""
    return plain_text(draw(chain))


def plain_text(*parts: RenderableType) -> str:
    """The parts as a terminal of 100 columns with no colour would show them."""
    out = io.StringIO()
    Console(file=out, width=100, color_system=None, force_jupyter=False).print(Group(*parts))
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def _rows(chain: Chain, ends: int | None) -> Iterator[tuple[int, Step] | None]:
    """Yields None for each step that is left out."""
    middle = range(0) if ends is None else range(ends, len(chain.outline) - ends)
    for number, (level, step) in enumerate(chain.outline):
        yield None if number in middle and not step.violation else (level, step)


def _cost(chain: Chain) -> str:
    """What a request that ran into a limit had used."""
    spent = chain.request.spent if chain.request and chain.limit_hit else None
    amounts = zip(spent or (), ("model call", "tool call", "token"), strict=False)
    return ", ".join(counted(number, noun) for number, noun in amounts if number)


def _words(parts: Iterator[Text]) -> Text:
    return Text("  ").join(part for part in parts if part)


def _headline(chain: Chain) -> Text:
    def parts() -> Iterator[Text]:
        path = chain.path or ("no agent" if chain.request else "no request")
        yield shown(f"{chain.guard}: {path}" if chain.guard else path, "bold")
        said = "stopped with a last answer" if chain.outcome == "last_answer" else chain.outcome
        ending = Text(said, _OUTCOME_STYLES.get(chain.outcome, "yellow"))
        if request := chain.request:
            if chain.outcome == "failed" and request.error:
                ending += shown(f" with {request.error}")
            ending.append(f" after {counted(request.hops, 'hop')}")
        yield ending
        if chain.request and chain.request in chain.violations:
            yield _verdict(chain.request)
        if chain.request and chain.request.separate:
            yield Text("separate request", "dim")
        if chain.request and chain.request.handoffs_only:
            yield Text("handoffs only", "dim")

    return _words(parts())


def _describe(step: Step) -> Iterator[Text]:
    if step.kind == "agent":
        yield shown(step.name, "bold cyan")
        if step.verbatim in ("restored", "missing"):
            yield Text(f"request {step.verbatim}", "yellow")
        elif step.verbatim == "withheld":  # the app asked for that, so it is no warning
            yield Text("request withheld", "dim")
        if step.violation in ("tool_loop", "budget"):  # the agent ran, and its call has no span
            yield Text("makes a call")
    elif step.kind == "handoff":
        verb = "delegates to " if step.delegation else "hands to "
        yield Text.assemble(verb, shown(step.name or "the next agent", "cyan"))
        if step.hop is not None:
            yield Text(f"hop {step.hop}{', fixed step' if step.fixed else ''}", "dim")
    else:
        yield Text.assemble("calls ", shown(step.name, "bold"))
        if step.approval:
            style = "green" if step.approval == "approved" else "yellow"
            yield shown(_APPROVALS.get(step.approval, step.approval), style)
    if step.violation:
        yield _verdict(step)
    elif step.failed and step.error not in GUARD_ERRORS:  # drawn on the step that raised it
        yield shown(f"raised {step.error}" if step.error else "failed", "red")
    if step.ping_pong and step.kind == "handoff" and step.violation != "ping_pong":
        yield Text("possible ping-pong", "yellow")


def _verdict(step: Step) -> Text:
    rule = step.violation + (f" ({', '.join(step.constraints)})" if step.constraints else "")
    word, style = _VERDICTS.get(step.outcome, ("REFUSED", "bold red"))
    return shown(f"{word} {rule}", style)
