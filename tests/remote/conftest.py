import contextlib

import httpx
import pytest

import hopguard
from tests.remote import processes
from tests.remote.team import make_guard, make_team


@pytest.fixture(scope="session")
def redis_url():
    with processes.redis_server() as url:
        yield url


@pytest.fixture(scope="session")
def pair(redis_url):
    """Two services that call each other."""
    with processes.services({"store": redis_url}, {"store": redis_url}) as urls:
        yield urls


@pytest.fixture
def caller():
    """Make this process the first caller: a team whose agents reach others at ``url``."""
    with contextlib.ExitStack() as stack:

        def caller(url, *, library=httpx, **options):
            guard = make_guard(**options)
            # After a 500 uvicorn drops the connection unannounced, perhaps as it is used again.
            fresh = library.Limits(max_keepalive_connections=0)
            client = library.Client(base_url=url, trust_env=False, timeout=30, limits=fresh)
            stack.enter_context(client)
            hopguard.instrument(client, guard, hosts=[url])

            def reach(name, task="go"):
                return client.post(f"/agents/{name}", json=task).json()

            team = make_team(guard, reach)
            team.guard, team.client, team.reach = guard, client, reach
            return team

        yield caller
