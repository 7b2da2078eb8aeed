"""Checks all that can be checked first, runs the command, and says if no agent was seen."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from hopguard._launch import hooks, watcher
from hopguard.cli._errors import CommandError
from hopguard.cli._run.flags import skipping_flag
from hopguard.cli._run.signals import end_like, wait_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.add_argument(
        "--policy",
        metavar="FILE",
        default=os.environ.get(watcher.POLICY) or None,
        help=f"the policy to apply (default: ${watcher.POLICY}; with none, observe and draw)",
    )
    parser.add_argument("--observe", action="store_true", help="only report what it would stop")
    parser.add_argument("--record", metavar="FILE", help="add the traces to this file")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python app.py"
    )


def run(args: argparse.Namespace) -> int:
    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command:
        raise CommandError("Name the command to run, as in: hopguard run python app.py")
    if flag := skipping_flag(command):
        raise CommandError(f"Python's flag {flag} would skip hopguard. Run it without that flag.")
    if shutil.which(command[0]) is None:  # before `--record python app.py` makes a file
        hint = f" Try: hopguard run python {command[0]}" if command[0].endswith(".py") else ""
        raise CommandError(f"Can't run {command[0]}: there is no such program.{hint}")
    variables = _variables(args)
    with tempfile.TemporaryDirectory(prefix="hopguard-") as folder:
        notes = _notes_in(Path(folder))
        child = _start(command, {**variables, watcher.NOTES: str(notes)})
        status = wait_for(child, give_up=lambda: _read(notes) == {watcher.REFUSED})
        noted = _read(notes)
    if watcher.REFUSED in noted:
        return watcher.REFUSAL_STATUS
    if watcher.SEEN not in noted:
        watcher.say(
            "no agent was seen, so nothing was guarded. The program ran no agent of a supported "
            "framework, or ran it in a Python that was started without our PYTHONPATH."
        )
    return end_like(status)


def _variables(args: argparse.Namespace) -> dict[str, str]:
    """Return the child's environment. Paths are absolute, as it may run in another folder."""
    ours = (watcher.POLICY, watcher.RECORD)
    variables = {name: value for name, value in os.environ.items() if name not in ours}
    variables[watcher.MODE] = _mode(args.policy, args.observe)
    if args.policy is not None:
        variables[watcher.POLICY] = os.path.abspath(args.policy)
    if args.record is not None:
        _check_record(args.record)
        variables[watcher.RECORD] = os.path.abspath(args.record)
    watcher.put_first(variables)
    return variables


def _mode(policy: str | None, observe: bool) -> str:
    if policy is None and not hooks.keys():
        return "observe"
    from hopguard._launch.policy import read_policy
    from hopguard.core.errors import ConfigurationError

    if policy is not None and not (policy and os.path.isfile(policy)):
        raise CommandError(f"The policy {policy!r} is not a file.")  # each process reads it anew
    try:
        mode = read_policy(policy, "observe" if observe else None, hooks.keys()).guard.mode
    except (ConfigurationError, ImportError) as error:
        raise CommandError(str(error)) from None
    if mode == "observe" and policy is not None and not observe:
        watcher.say(f'{policy} has mode = "observe", so nothing will be stopped.')
    return mode


def _check_record(path: str) -> None:
    """Refuse a file that isn't a recording, so that a mistyped name harms nothing."""
    try:
        with open(path, "a+b") as file:
            if size := file.tell():
                file.seek(0)
                if not file.read(64).startswith(b'{"resourceSpans"'):
                    raise CommandError(f"{path} holds something other than a recording.")
                file.seek(size - 1)
                if file.read(1) != b"\n":
                    file.write(b"\n")
    except OSError as error:
        raise CommandError(f"Can't record to {path}: {error.strerror or error}.") from None


def _notes_in(folder: Path) -> Path:
    """Create the file in which the child processes report to the launcher.

    A server's workers may run as another user, so any user can write to it, but only by knowing its
    random name.
    """
    notes = folder / os.urandom(16).hex()
    notes.touch()
    notes.chmod(0o622)
    folder.chmod(0o711)
    return notes


def _read(notes: Path) -> set[str]:
    try:
        return set(notes.read_text("ascii").split())
    except FileNotFoundError:  # the system clears out old temporary files
        return {watcher.SEEN}


def _start(command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=variables, close_fds=False)  # it may inherit sockets
    except OSError as error:
        raise CommandError(f"Can't run {command[0]}: {error.strerror}.") from None
