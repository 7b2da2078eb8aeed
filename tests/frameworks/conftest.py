import pytest

from hopguard.testing.conformance.cases import recorded_spans

recorded_spans()  # before a framework can set a provider of its own


@pytest.fixture(autouse=True)
def spans():
    recorded_spans().clear()
    return recorded_spans()
