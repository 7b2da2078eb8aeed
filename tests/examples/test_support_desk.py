import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_desk"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a copy of the example, away from this project's own settings."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "desk")

    def run(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
        assert (result.returncode, result.stderr) == (0, ""), result.stdout
        return result.stdout

    return run


def test_the_tour(python):
    out = python("desk.py")
    assert "triage > orders > triage > refunds  finished" in out
    assert "calls send_email  approved" in out
    assert "triage > refunds > manager > human  finished" in out


def test_a_request_of_ones_own(python):
    assert "Desk: Refunded 40.00 for order 1001." in python("desk.py", "Refund", "1001")


def test_its_own_tests_cover_its_policy(python):
    out = python("-m", "pytest", "--hopguard-require-coverage")
    assert "support: 8 of 8 routes taken, 2 of 2 constraints fired" in out


def test_its_policy_has_no_faults(python):
    assert "no faults" in python("-m", "hopguard", "check", "desk:guard")
