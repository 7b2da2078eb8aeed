"""Parses the command line and runs one command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from hopguard.cli import _check, _demo, _report
from hopguard.cli._errors import CommandError
from hopguard.telemetry._chains.drawing import printable

_COMMANDS = {
    "demo": (_demo, "Run scripted agents through the guard and draw each chain."),
    "report": (_report, "Sum up traces from Jaeger or a JSON file, and suggest max_hops."),
    "check": (_check, "List the mistakes in a guard's rules and routes."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if `check` found a fault, or 2 for bad input."""
    parser = argparse.ArgumentParser(
        prog="hopguard", description="Guards the handoffs between LLM agents."
    )
    parser.add_argument("--version", action="version", version=f"hopguard {version('hopguard')}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, (module, purpose) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=purpose, description=purpose))
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = _COMMANDS[args.command][0].run(args)
        sys.stdout.flush()
    except CommandError as error:
        print(f"hopguard {args.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status
