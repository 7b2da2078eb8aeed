"""The guard decides the same, whatever else goes on in the process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.load.scenes import EXPECTED, decide


def test_decisions_with_nothing_around():
    assert decide() == EXPECTED


@pytest.mark.parametrize(
    "program",
    [
        ["hung_collector"],
        ["beside_instrumentation", "hopguard first"],
        ["beside_instrumentation", "OpenTelemetry first"],
        ["after_a_fork"],
        ["fork_among_threads"],
    ],
    ids=", ".join,
)
def test_decisions_are_the_same(program, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    done = subprocess.run(
        [sys.executable, "-m", "tests.load.programs", *program],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout)
    assert runs and runs == [EXPECTED] * len(runs)
