"""Runs `hopguard run` as a user does."""

import os
import subprocess
import sys

from tests.pages import ROOT

HOPGUARD = [sys.executable, "-m", "hopguard"]
PYTHON = sys.executable
NO_AGENT = "no agent was seen"
POLICY = """
max_hops = 3
[[constraints]]
id = "C1"
forbids = "delete_records"
"""


def variables(**more):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "HOPGUARD_"))}
    return {**kept, "COLUMNS": "200", **more}


def command(*words, cwd=ROOT, stdin="", **more):
    options = {"cwd": cwd, "env": variables(**more), "encoding": "utf-8", "timeout": 150}
    return subprocess.run(list(map(str, words)), input=stdin, capture_output=True, **options)


def launch(*arguments, **options):
    return command(*HOPGUARD, "run", *arguments, **options)


def policy_in(folder, text=POLICY):
    (path := folder / "policy.toml").write_text(text, encoding="utf-8")
    return path


def refusal(done):
    """Return the one line with which a command was refused."""
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    (line,) = done.stderr.splitlines()
    return line
