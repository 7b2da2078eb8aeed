import pytest

from tests.frameworks.praisonai.driver import driver  # noqa: F401 - before PraisonAI is imported


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """PraisonAI reads rules from the working directory, and keeps files there."""
    monkeypatch.chdir(tmp_path)
