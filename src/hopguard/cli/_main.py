"""Parses the command line and runs one command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from hopguard.cli._errors import CommandError

# Each is the module `_NAME`. Only the one that is asked for is imported, so `run` starts quickly.
_COMMANDS = {
    "demo": "Run scripted agents through the guard and draw each chain.",
    "run": "Run a program with its agent frameworks guarded, and no change to its code.",
    "report": "Sum up traces from Jaeger or a JSON file, and suggest max_hops.",
    "replay": "List what a policy would have refused in recorded requests.",
    "check": "List the mistakes in a guard's rules and routes.",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"hopguard {version('hopguard')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if a command found a fault, or 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="hopguard", description="Guards the handoffs between LLM agents."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if name in argv[:1]:
            module = import_module(f"hopguard.cli._{name}")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = module.run(args)
        sys.stdout.flush()
    except CommandError as error:
        from hopguard.telemetry._chains.drawing import printable

        print(f"hopguard {args.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status
