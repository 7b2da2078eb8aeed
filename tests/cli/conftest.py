import json
import sys
from types import SimpleNamespace

import pytest

from hopguard.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process, at 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def report(command):
    """The JSON report on the one guard in the sources."""

    def run(*arguments):
        result = command("report", "--json", *arguments)
        assert (result.status, result.err) == (0, "")
        (guard,) = json.loads(result.out)["guards"]
        return guard

    return run


@pytest.fixture
def refusal(command):
    """The one line with which the command turns down bad input."""

    def run(*arguments):
        result = command(*arguments)
        assert (result.status, result.out) == (2, "")
        (line,) = result.err.splitlines()
        return line

    return run
