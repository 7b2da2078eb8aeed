import pytest

from tests.replay.recorder import recording


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    with recording() as recorder:
        yield recorder
