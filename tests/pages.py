"""Runs the code blocks of a page of the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [code for kind, _, code in _BLOCK.findall(read(page)) if kind == language]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def run(command, cwd, env=None):
    """Run a command as a user of this environment would, and return what it printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, "PATH": path, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_page(page, folder, env=None):
    """Run a page in ``folder``, and return what it printed.

    A block marked ``title="name"`` is saved under that name. The other Python blocks run in order
    as one program, and then each ``sh`` block runs in bash. Every line of a ``text`` block marked
    ``output`` must have been printed.
    """
    program, scripts, expected = [], [], []
    for kind, info, code in _BLOCK.findall(read(page)):
        if title := re.search(r'title="(.+?)"', info):
            (folder / title[1]).write_text(code, encoding="utf-8")
        elif kind == "python":
            program.append(code)
        elif kind == "sh":
            scripts.append(code)
        elif "output" in info:
            expected += code.splitlines()
    assert program or scripts, f"{page} has nothing to run"
    printed = ""
    if program:
        (folder / "page.py").write_text("\n".join(program), encoding="utf-8")
        printed += run([sys.executable, "page.py"], folder, env)
    for script in scripts:
        printed += run(["bash", "-euo", "pipefail", "-c", script], folder, env)
    for line in expected:
        assert " ".join(line.split()) in " ".join(printed.split()), f"{line!r} not in:\n{printed}"
    return printed
