import uuid

import pytest

from tests.protocols.a2a.serving import pair_of
from tests.remote import processes


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def pair():
    """The URLs of billing and shipping, which call each other."""
    with processes.redis_server() as store, pair_of("service", store=store) as urls:
        yield urls


@pytest.fixture
def billing(pair):
    return pair[0]


@pytest.fixture
def tag():
    """Names this test's entries in a service's log."""
    return uuid.uuid4().hex
