import subprocess
import sys

import pytest


@pytest.fixture
def run_pytest(tmp_path):
    """Runs pytest as a user would, in a folder that holds only these files."""

    def run(*arguments, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-q", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")

    return run
