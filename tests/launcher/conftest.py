import shutil
from pathlib import Path

import pytest

from tests.launching import policy_in


@pytest.fixture
def home(tmp_path):
    """A folder with the app and its policy.toml."""
    for name in ("desk.py", "web.py", "jobs.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    policy_in(tmp_path)
    return tmp_path
