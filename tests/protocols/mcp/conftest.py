import os

import pytest

from tests.protocols.mcp.serving import NAMES, OFFLINE, pair_of

os.environ.update(OFFLINE)  # FastMCP reads its settings when it is imported


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def pair():
    with pair_of() as urls:
        yield urls


@pytest.fixture(params=list(NAMES))
def kind(request):
    return request.param


@pytest.fixture
def url(pair, kind):
    return pair[kind]
