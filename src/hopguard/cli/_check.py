"""`hopguard check`: imports a guard, and lists its mistakes or draws its routes."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from types import ModuleType

from hopguard import Guard
from hopguard.cli._errors import CommandError
from hopguard.cli._mermaid import fits, label
from hopguard.core.constraints import matches
from hopguard.telemetry._chains.drawing import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="MODULE:GUARD", help="such as myapp.agents:guard; the module is imported")
    add("--mermaid", action="store_true", help="print the routes as a Mermaid flowchart")
    add(
        "--tools",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="tools that no @guard.tool names, such as a framework's",
    )


def run(args: argparse.Namespace) -> int:
    guard = _load(args.target)
    tools = [name for given in args.tools for name in given.replace(",", " ").split()]
    findings = guard.check(tools=tools)
    agents, routes = guard._config.policy.names(), guard.routes()
    if args.mermaid:
        chart = "\n".join(_mermaid(agents, routes, guard._config.fallback))
        print(chart)
        if not fits(chart, len(routes)):
            print(
                "To draw a chart this big, raise Mermaid's maxEdges and maxTextSize.",
                file=sys.stderr,
            )

    out = sys.stderr if args.mermaid else sys.stdout
    for finding in findings:
        print(printable(finding.message), file=out)
    if any(finding.kind == "unmatched_tool" for finding in findings) and not tools:
        print("If a framework runs such a tool, name it with --tools.", file=out)
    for glob in guard._config.policy.globs:
        if glob not in agents:
            print(printable(_reach(glob, agents)), file=out)
    sizes = {"agent": len(agents), "route": len(routes), "constraint": len(guard.constraints)}
    checked = ", ".join(counted(size, noun) for noun, size in sizes.items())
    verdict = counted(len(findings), "fault") if findings else "no faults"
    print(f"Guard {printable(guard.name)}: {verdict} in {checked}.", file=out)
    return 1 if findings else 0


def _reach(glob: str, agents: list[str]) -> str:
    """Say which agents a glob matches.

    Matching none is no fault, since a framework's agents are unknown until they run.
    """
    if matched := [name for name in agents if matches(name, [glob])]:
        return f"The rules for {glob!r} apply to {', '.join(map(repr, matched))}."
    return (
        f"The rules for {glob!r} match no agent that the guard knows yet. "
        "If they are for a framework's agents, check the spelling."
    )


def _load(target: str) -> Guard:
    if target.endswith(".toml"):
        raise CommandError("Give the guard that loads this policy, as in app:guard.")
    source, colon, attribute = target.rpartition(":")
    if not colon or "\\" in attribute:  # that colon was a Windows drive's
        source, attribute = target, "guard"
    module = _import(source)
    try:
        found = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        problem = f"{source} has no {attribute!r}"
    else:
        if isinstance(found, Guard):
            return found
        problem = f"{source}:{attribute} is a {type(found).__name__}, not a Guard"
    guards = [name for name, value in vars(module).items() if isinstance(value, Guard)]
    raise CommandError(f"{problem}. Its guards: {', '.join(guards) or 'none'}.")


def _import(source: str) -> ModuleType:
    """Imports a module from the current folder, as `python -m` would, or a file from its own."""
    name = source
    sys.path.insert(0, os.getcwd())
    if source.endswith(".py"):
        path = Path(source).resolve()
        if not path.is_file():
            raise CommandError(f"there is no file {source}.")
        name, folder = path.stem, path.parent
        while (folder / "__init__.py").is_file():
            name, folder = f"{folder.name}.{name}", folder.parent
        sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what it prints is no part of a diagram
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise CommandError(
            f"cannot import {source}: {type(error).__name__}: {error}{_whereabouts(error)}"
        ) from None


def _whereabouts(error: BaseException) -> str:
    """The line of the user's module that was running."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


def _mermaid(
    agents: list[str], routes: list[tuple[str, str]], fallback: str | None
) -> Iterator[str]:
    ids = {name: f"a{number}" for number, name in enumerate(agents)}
    yield "flowchart LR"
    for name, id_ in ids.items():
        yield f'    {id_}["{label(name)}{" (fallback)" if name == fallback else ""}"]'
    for sender, receiver in routes:
        yield f"    {ids[sender]} --> {ids[receiver]}"
